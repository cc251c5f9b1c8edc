#include "kernels/cpu/cpu_backend.h"

#include <cstring>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/huge_pages.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/miss_channel.h"

namespace yoke::cpu {
namespace {

// Every call has finished by the time it returns.
class PassedFence final : public Fence {
 public:
  void Record() override {}
  absl::Status Wait() override { return absl::OkStatus(); }
};

class InstantCopyStream final : public CopyStream {
 public:
  void Start(std::span<const Fetch> moves, int64_t bytes) override {
    for (const Fetch& move : moves) std::copy_n(move.from, bytes, move.to);
  }
  void Join() override {}
  void Wait() override {}
};

class InstantUploadStream final : public UploadStream {
 public:
  void Send(const Fetch& move, int64_t bytes, const SlotUpdate& update,
            SlotUpdate* inbox) override {
    std::copy_n(move.from, bytes, move.to);
    inbox->fetch = update.fetch;
    inbox->entry = update.entry;
    inbox->victim = update.victim;
    std::atomic_ref(inbox->format).store(update.format);
  }
  void Wait() override {}
};

class CpuBackend final : public CpuOps {
 public:
  CpuBackend(std::shared_ptr<ThreadPool> pool, InstructionSet set) {
    work_.pool = std::move(pool);
    work_.kernels = KernelsFor(set);
  }

  absl::Status Reserve(const OpLimits& limits) override {
    reserved_limits_ = limits;
    ASSIGN_OR_RETURN(reserved_, MapHugePages(CpuScratchBytes(limits, work_.pool->threads())));
    UseScratch(nullptr, limits);
    return absl::OkStatus();
  }

  void UseScratch(std::byte* memory, const OpLimits& limits) override {
    work_.limits = memory != nullptr ? limits : reserved_limits_;
    work_.layout = {work_.limits, work_.pool->threads()};
    work_.scratch = memory != nullptr ? memory : reserved_.get();
  }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override { return MapHugePages(bytes); }
  absl::StatusOr<Buffer> AllocateHost(int64_t bytes) override { return MapHugePages(bytes); }
  absl::StatusOr<Buffer> PageLock(std::byte* memory, int64_t /*bytes*/) override {
    return Buffer(memory, [](std::byte*) {});
  }

  Matrix LoadMatrix(const HostMatrix& source, std::byte* destination) override {
    const int64_t row_bytes = WeightBytes(source.type, source.columns);
    const int task_rows = static_cast<int>(kMib / std::max<int64_t>(row_bytes, 1) + 1);
    work_.pool->Run(DivideUp(source.rows, task_rows), [&](int task, int /*thread*/) {
      const int first = task * task_rows;
      for (int row = first; row < std::min(source.rows, first + task_rows); ++row) {
        std::copy_n(source.data + row * source.row_stride_bytes, row_bytes,
                    destination + row * row_bytes);
      }
    });
    return {destination, source.type, source.rows, source.columns};
  }

  void CopyIn(const void* host, void* device, int64_t bytes) override {
    if (bytes > 0) memcpy(device, host, bytes);
  }
  void CopyOut(const void* device, void* host, int64_t bytes) override {
    if (bytes > 0) memcpy(host, device, bytes);
  }
  void Copy(const void* from, void* to, int64_t bytes) override { CopyIn(from, to, bytes); }
  void Clear(void* device, int64_t bytes) override {
    if (bytes > 0) memset(device, 0, bytes);
  }

  void LaunchGraph(int /*key*/, const std::function<void()>& work) override { work(); }
  std::unique_ptr<Fence> MakeFence() override { return std::make_unique<PassedFence>(); }
  std::unique_ptr<CopyStream> MakeCopyStream() override {
    return std::make_unique<InstantCopyStream>();
  }
  std::unique_ptr<UploadStream> MakeUploadStream() override {
    return std::make_unique<InstantUploadStream>();
  }
  void* stream() override { return nullptr; }

 private:
  OpLimits reserved_limits_;
  Buffer reserved_;
};

}  // namespace
}  // namespace yoke::cpu

namespace yoke {

std::unique_ptr<HostBackend> MakeHostBackend(std::shared_ptr<cpu::ThreadPool> pool,
                                             InstructionSet set) {
  return std::make_unique<cpu::CpuBackend>(std::move(pool), set);
}

absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(const std::vector<int>& cpus,
                                                        InstructionSet set) {
  if (!IsSupported(set)) {
    return absl::NotFoundError(absl::StrFormat(
        "this processor lacks %s", set == InstructionSet::kAvx2 ? "AVX2" : "AVX-512 with VNNI"));
  }
  ASSIGN_OR_RETURN(std::unique_ptr<cpu::ThreadPool> pool, cpu::ThreadPool::Create(cpus));
  return MakeHostBackend(std::move(pool), set);
}

}  // namespace yoke

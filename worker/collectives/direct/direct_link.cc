#include "worker/collectives/direct/direct_link.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "common/base/shared_mapping.h"
#include "kernels/cuda/cuda_ops.h"
#include "kernels/cuda/exchange/direct_exchange.h"
#include "kernels/history.h"

namespace yoke {
namespace {

absl::Status IpcStatus(cudaError_t result) {
  if (result == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();
  return absl::UnavailableError(cudaGetErrorString(result));
}

// The buffers outlive the back end, which those of a CUDA back end can.
class DirectLink final : public Collectives {
 public:
  DirectLink(DirectRoute route, int rank, int ranks, Backend& backend)
      : route_(std::move(route)),
        launcher_(cuda::LauncherOf(backend)),
        boxes_{.rank = rank, .ranks = ranks, .inbox = WordsOf(route_.inbox)} {
    boxes_.outboxes[0] = WordsOf(route_.inbox);
    std::ranges::transform(route_.outboxes, boxes_.outboxes, WordsOf);
  }

  ~DirectLink() override {
    if (stopped_ != nullptr) Abort();
  }

  absl::Status Allocate(Backend& backend, std::chrono::nanoseconds timeout) {
    const int64_t history_bytes = int64_t{sizeof(uint2)} * boxes_.ranks * cuda::kMailboxWords;
    ASSIGN_OR_RETURN(state_, backend.Allocate(history_bytes + cuda::kMailboxWords));
    ASSIGN_OR_RETURN(stopped_, backend.AllocateHost(sizeof(uint32_t)));
    boxes_.history = reinterpret_cast<uint2*>(state_.get());
    boxes_.rounds = reinterpret_cast<uint8_t*>(state_.get() + history_bytes);
    boxes_.stopped = WordsOf(stopped_);
    boxes_.timeout_nanoseconds = timeout.count();
    *boxes_.stopped = 0;
    return backend.Finish();
  }

  void Run(const Exchange& exchange, void* data, int64_t bytes) override {
    YOKE_CHECK(exchange.kind != Exchange::Kind::kSend || boxes_.ranks == 2);
    const bool receives = exchange.spreads() || exchange.to == boxes_.rank;
    if (exchange.sums()) {
      auto* terms = static_cast<float*>(data);
      return cuda::DirectAllReduce(
          launcher_, boxes_,
          {terms, static_cast<int>(bytes / sizeof(float)), receives ? terms : nullptr});
    }
    std::vector<Interval> parts(boxes_.ranks);
    parts[exchange.from].end = static_cast<int>(bytes / sizeof(uint16_t));
    cuda::DirectAllGather(launcher_, boxes_, static_cast<uint16_t*>(data), parts, receives);
  }

  bool FusedAllReduce(const Exchange& /*exchange*/, float* terms, float* residual,
                      int count) override {
    cuda::DirectAllReduce(launcher_, boxes_, cuda::FusedProblem(terms, residual, count));
    return true;
  }

  void GatherColumns(int to, int rows, Rows matrix, std::span<const Interval> columns) override {
    for (int row = 0; row < rows; ++row) {
      cuda::DirectAllGather(launcher_, boxes_, reinterpret_cast<uint32_t*>(RowOf(matrix, row)),
                            columns, to == boxes_.rank);
    }
  }

  absl::Status status() override {
    if (std::atomic_ref(*boxes_.stopped) == 0) return absl::OkStatus();
    return absl::AbortedError("a direct exchange was stopped while it waited for another rank");
  }

  void Abort() override { std::atomic_ref(*boxes_.stopped).store(1); }

 private:
  static uint32_t* WordsOf(const Buffer& buffer) {
    return reinterpret_cast<uint32_t*>(buffer.get());
  }

  const DirectRoute route_;
  Buffer state_;
  Buffer stopped_;
  cuda::Launcher& launcher_;  // Gone by the time of the destructor.
  cuda::Mailboxes boxes_;
};

}  // namespace

absl::StatusOr<DirectRoute> RouteThroughRam(int fd, int ranks, Backend& backend) {
  const int64_t bytes = cuda::InboxBytes(ranks);
  if (ftruncate(fd, bytes) != 0) return absl::ErrnoToStatus(errno, "cannot size shared memory");
  ASSIGN_OR_RETURN(const std::shared_ptr<std::byte[]> mapping, MapShared(fd, bytes));
  ASSIGN_OR_RETURN(Buffer locked, backend.PageLock(mapping.get(), bytes));
  // The mapping must last until it has been unlocked.
  const auto unlock = [mapping, unlock = locked.get_deleter()](std::byte* data) { unlock(data); };
  return DirectRoute{Buffer(locked.release(), unlock)};
}

absl::StatusOr<std::string> OfferInbox(DirectRoute& route, int ranks, Backend& backend) {
  ASSIGN_OR_RETURN(route.inbox, backend.Allocate(cuda::InboxBytes(ranks)));
  RETURN_IF_ERROR(backend.Finish());  // It is zeroed before any peer can write to it.
  cudaIpcMemHandle_t handle;
  RETURN_IF_ERROR(IpcStatus(cudaIpcGetMemHandle(&handle, route.inbox.get())));
  return std::string(handle.reserved, sizeof(handle.reserved));
}

absl::Status OpenOutbox(DirectRoute& route, const std::string& handle) {
  cudaIpcMemHandle_t theirs;
  if (handle.size() != sizeof(theirs)) return absl::UnavailableError("a rank offers no inbox");
  std::memcpy(&theirs, handle.data(), sizeof(theirs));
  void* memory = nullptr;
  RETURN_IF_ERROR(IpcStatus(cudaIpcOpenMemHandle(&memory, theirs, cudaIpcMemLazyEnablePeerAccess)));
  route.outboxes.emplace_back(static_cast<std::byte*>(memory), cudaIpcCloseMemHandle);
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Collectives>> MakeDirectLink(DirectRoute route, int rank, int ranks,
                                                            Backend& backend,
                                                            std::chrono::seconds timeout) {
  YOKE_CHECK(0 <= rank && rank < ranks && ranks <= kMaxDirectRanks);
  auto link = std::make_unique<DirectLink>(std::move(route), rank, ranks, backend);
  RETURN_IF_ERROR(link->Allocate(backend, timeout));
  return link;
}

}  // namespace yoke

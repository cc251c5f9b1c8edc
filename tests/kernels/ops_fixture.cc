#include "tests/kernels/ops_fixture.h"

#include <algorithm>
#include <utility>

#include "common/base/arithmetic.h"
#include "kernels/cpu/cpu_backend.h"

#ifdef YOKE_CUDA
#include "kernels/cuda/cuda_backend.h"
#endif

namespace yoke::testing {
namespace {

// As floats these bytes are NaNs, so that reading past an end shows too.
constexpr int kGuardBytes = 256;
std::string Guard() { return std::string(kGuardBytes, '\xFF'); }  // NOLINT(*-braced-init-list)

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(const std::string& name, int cpu_threads) {
  const std::vector<int> cpus(cpu_threads, -1);
  if (name == "Portable") return MakeCpuBackend(cpus, InstructionSet::kPortable);
  if (name == "Avx2") return MakeCpuBackend(cpus, InstructionSet::kAvx2);
  if (name == "Avx512") return MakeCpuBackend(cpus, InstructionSet::kAvx512);
#ifdef YOKE_CUDA
  return MakeCudaBackend("");
#else
  return absl::NotFoundError("this build has no CUDA back end");
#endif
}

}  // namespace

Device::Device(std::unique_ptr<Backend> backend, const OpLimits& limits)
    : backend_(std::move(backend)) {
  EXPECT_EQ(backend_->Reserve(limits), absl::OkStatus());
}

std::byte* Device::Allocate(int64_t bytes) {
  allocations_.push_back({backend_->Allocate(bytes + kGuardBytes).value(), bytes});
  std::byte* data = allocations_.back().buffer.get();
  backend_->CopyIn(Guard().data(), data + bytes, kGuardBytes);
  return data;
}

Rows Device::FilledRows(int rows, int width, float value) {
  return {Upload(std::vector<float>(size_t{1} * rows * width, value)), width};
}

Matrix Device::Load(const Weights& weights) {
  Matrix matrix = backend_->LoadMatrix(weights.View(), Allocate(BytesOf(weights.bytes)));
  matrix.scale = weights.scale;
  return matrix;
}

Experts Device::Load(std::span<const Expert> experts) {
  const auto room = [](const Weights& w) { return RoundUp(BytesOf(w.bytes), kAlignmentBytes); };
  const Expert& first = experts[0];
  Experts loaded = {.gate = {0, first.gate.type},
                    .up = {room(first.gate), first.up.type},
                    .down = {room(first.gate) + room(first.up), first.down.type},
                    .width = first.gate.rows};
  const int64_t slot_bytes = loaded.down.offset_bytes + room(first.down);
  std::byte* slot = Allocate(slot_bytes * std::ssize(experts));
  std::vector<const std::byte*> slots(experts.size());
  // Backwards, so that only the table says where an expert is.
  for (size_t id = experts.size(); id-- > 0; slot += slot_bytes) {
    if (!experts[id].present) continue;
    backend_->LoadMatrix(experts[id].gate.View(), slot + loaded.gate.offset_bytes);
    backend_->LoadMatrix(experts[id].up.View(), slot + loaded.up.offset_bytes);
    backend_->LoadMatrix(experts[id].down.View(), slot + loaded.down.offset_bytes);
    slots[id] = slot;
  }
  loaded.slots = Upload(slots);
  const auto scales_of = [&](Weights Expert::* part) {
    std::vector<float> scales(experts.size());
    std::ranges::transform(experts, scales.begin(),
                           [&](const Expert& expert) { return (expert.*part).scale; });
    return (first.*part).scale == 1 ? nullptr : Upload(scales);
  };
  loaded.gate.scales = scales_of(&Expert::gate);
  loaded.up.scales = scales_of(&Expert::up);
  loaded.down.scales = scales_of(&Expert::down);
  return loaded;
}

Batch Device::MakeBatch(const std::vector<RowPlace>& places, int decode_rows) {
  const int rows = static_cast<int>(places.size());
  prefills_.clear();
  for (int row = decode_rows; row < rows; ++row) {
    if (prefills_.empty() || prefills_.back().first.slot != places[row].slot) {
      prefills_.push_back({row, 0, places[row]});
    }
    ++prefills_.back().rows;
  }
  return {rows, decode_rows, Upload(places), prefills_};
}

void Device::Finish() {
  // Nothing that follows a failure on the device means anything, so this throws.
  if (const absl::Status status = backend_->Finish(); !status.ok()) {
    throw std::runtime_error("the device failed: " + status.ToString());
  }
}

void Device::Release() {
  for (const Allocation& allocation : allocations_) {
    std::string guard(kGuardBytes, 0);
    backend_->CopyOut(allocation.buffer.get() + allocation.bytes, guard.data(), kGuardBytes);
    Finish();
    EXPECT_TRUE(guard == Guard()) << "a write ran past an allocation of " << allocation.bytes;
  }
  allocations_.clear();
}

void OpsTest::Open(const OpLimits& limits, int cpu_threads) {
  TearDown();
  absl::StatusOr<std::unique_ptr<Backend>> backend = MakeBackend(GetParam(), cpu_threads);
  if (absl::IsNotFound(backend.status())) GTEST_SKIP() << backend.status().message();
  ASSERT_EQ(backend.status(), absl::OkStatus());
  device_ = std::make_unique<Device>(*std::move(backend), limits);
}

void OpsTest::TearDown() {
  if (device_ != nullptr) device_->Release();
  device_.reset();
}

INSTANTIATE_TEST_SUITE_P(, OpsTest, ::testing::ValuesIn(kBackends), NameOfBackend);
INSTANTIATE_TEST_SUITE_P(, CpuOpsTest, ::testing::Values("Portable", "Avx2", "Avx512"),
                         NameOfBackend);

}  // namespace yoke::testing

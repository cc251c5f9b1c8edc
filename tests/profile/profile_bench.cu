// Measures what a profile imitates, and fails if a figure is too far from its target.
#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>

#include "common/base/affinity.h"
#include "common/base/arithmetic.h"
#include "kernels/cpu/instruction_set.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/probes.h"
#include "kernels/cuda/tensor_cores.cuh"
#include "tests/profile/cards.h"

namespace yoke::profile {
namespace {

constexpr double kBusTolerance = 0.03;
// The padding comes in whole instructions.
constexpr double kTensorTolerance = 0.10;

// Enough warps to fill the tensor cores in whatever order the compiler puts a warp's MMAs.
constexpr int kThreads = 1024;
constexpr int kChains = 4;
constexpr int kRounds = 512;

YOKE_DEVICE void Multiply(float (&sums)[4], uint32_t x) { cuda::Mma(sums, {x, x, x, x}, x, x); }

// No kernel has the other two kinds yet.
template <typename Sums>
YOKE_DEVICE void Multiply(Sums& sums, uint32_t x) {
  WholeMma(sums, x);
  cuda::PadMma(sums);
}

struct Results {
  int64_t clocks;
  int resident, most_resident;
  int sink;
};

template <typename Sum, int kCount>
__global__ void __launch_bounds__(kThreads) TimeMmas(Results* results) {
  Sum sums[kChains][kCount];
#pragma unroll
  for (int i = 0; i < kChains * kCount; ++i) sums[i / kCount][i % kCount] = i;
  const int64_t start = clock64();
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
#pragma unroll
    for (auto& chain : sums) Multiply(chain, threadIdx.x);
  }
  __syncthreads();
  results->clocks = clock64() - start;
#pragma unroll
  for (int i = 0; i < kChains * kCount; ++i) results->sink += sums[i / kCount][i % kCount];
}

__global__ void CountResidents(Results* results) {
  atomicMax(&results->most_resident, atomicAdd(&results->resident, 1) + 1);
  SleepUntil(Now() + 100'000 * kTicksPerNanosecond);
  atomicSub(&results->resident, 1);
}

class Bench {
 public:
  // Returns whether all figures agree with their targets.
  bool Run(const Card& card) {
    std::printf("| Simulated %s | Target | Measured |\n| --- | ---: | ---: |\n", card.name);
    Report("Resident blocks of 30 KiB", card.multiprocessors * (card.shared_kib / 31),
           ResidentBlocks(30 * 1024), 0);
    MeasureBuses(card);
    Report("Operations a clock, fp16 with fp32 accumulation", kFloatSumOperations,
           OperationsPerClock(TimeMmas<float, 4>, 16), kTensorTolerance);
    Report("Operations a clock, fp16 with fp16 accumulation", kHalfSumOperations,
           OperationsPerClock(TimeMmas<uint32_t, 2>, 16), kTensorTolerance);
    Report("Operations a clock, int8", kIntegerSumOperations,
           OperationsPerClock(TimeMmas<int, 4>, 32), kTensorTolerance);
    Report("AVX-512", 0, IsSupported(InstructionSet::kAvx512), 0);
    std::printf("\nCPUs: %s\n", FormatCpuList(AllowedCpus()).c_str());
    return agrees_;
  }

 private:
  void MeasureBuses(const Card& card) {
    constexpr int64_t kVramBytes = 1024 * kMib;
    constexpr int64_t kHostBytes = 64 * kMib;
    constexpr int64_t kExpertBytes = 2 * kMib;
    const Buffer vram = gpu_->Allocate(kVramBytes).value();
    const Buffer host = gpu_->AllocateHost(kHostBytes).value();
    std::fill_n(host.get(), kHostBytes, std::byte{0});
    const auto report = [&](const char* name, double target, int64_t bytes, const auto& work) {
      Report(name, target, static_cast<double>(bytes) / Seconds(work) / 1e9, kBusTolerance);
    };
    report("VRAM, GB/s", card.vram_gb_per_second, kVramBytes,
           [&] { cuda::ReadZeros(*gpu_, vram.get(), kVramBytes); });
    report("A kernel reads RAM, GB/s", card.pcie_gb_per_second, kHostBytes,
           [&] { cuda::ReadZeros(*gpu_, host.get(), kHostBytes); });
    report("Uploads of 2 MiB, GB/s", card.pcie_gb_per_second, kHostBytes, [&] {
      for (int64_t at = 0; at < kHostBytes; at += kExpertBytes) {
        gpu_->CopyIn(host.get() + at, vram.get() + at, kExpertBytes);
      }
    });
    report("A download, GB/s", card.pcie_gb_per_second, kHostBytes,
           [&] { gpu_->CopyOut(vram.get(), host.get(), kHostBytes); });
  }

  template <typename Work>
  double Seconds(const Work& work) {
    constexpr int kRuns = 8;
    work();
    YOKE_CHECK(gpu_->Finish().ok());
    const auto start = std::chrono::steady_clock::now();
    for (int run = 0; run < kRuns; ++run) work();
    YOKE_CHECK(gpu_->Finish().ok());
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / kRuns;
  }

  Results Launch(void (*kernel)(Results*), int blocks, int threads, int shared_bytes) {
    const Buffer on_device = gpu_->Allocate(sizeof(Results)).value();
    cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                         cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    kernel<<<blocks, threads, shared_bytes, static_cast<cudaStream_t>(gpu_->stream())>>>(
        reinterpret_cast<Results*>(on_device.get()));
    Results results;
    gpu_->CopyOut(on_device.get(), &results, sizeof(results));
    YOKE_CHECK(gpu_->Finish().ok());
    return results;
  }

  int ResidentBlocks(int shared_bytes) {
    return Launch(CountResidents, 2048, 1, shared_bytes).most_resident;
  }

  double OperationsPerClock(void (*kernel)(Results*), int depth) {
    const double mmas = kThreads / cuda::kWarp * kChains * kRounds;
    return mmas * 2 * 16 * 8 * depth / Launch(kernel, 1, kThreads, 0).clocks;
  }

  void Report(const char* name, double target, double measured, double tolerance) {
    const bool agrees = std::abs(measured - target) <= tolerance * target;
    std::printf("| %s | %g | %.4g%s |\n", name, target, measured, agrees ? "" : " (too far)");
    agrees_ &= agrees;
  }

  const std::unique_ptr<Backend> gpu_ = MakeCudaBackend("").value();
  bool agrees_ = true;
};

}  // namespace
}  // namespace yoke::profile

int main() { return yoke::profile::Bench().Run(yoke::profile::ImitatedCard()) ? 0 : 1; }

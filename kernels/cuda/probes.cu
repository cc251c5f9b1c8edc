#include <cuda_runtime.h>

#include "kernels/cuda/pacing.cuh"
#include "kernels/cuda/probes.h"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsPerThread = 8;
constexpr int64_t kBlockWords = kThreads * kLoadsPerThread;

__global__ void __launch_bounds__(kThreads) ReadWords(uint4* words) {
  uint4* own = words + blockIdx.x * kBlockWords + threadIdx.x;
  PacedReads reads;
  reads.Add(threadIdx.x, kThreads, {{own - threadIdx.x, kBlockWords * int{sizeof(uint4)}}});
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kLoadsPerThread; ++i) {
    const uint4 word = own[i * kThreads];
    bits |= word.x | word.y | word.z | word.w;
  }
  if (bits != 0) own->x = bits;  // Never happens, but keeps the loads.
}

__global__ void Nothing() {}

cudaStream_t StreamOf(Backend& backend) { return static_cast<cudaStream_t>(backend.stream()); }

}  // namespace

void ReadZeros(Backend& backend, std::byte* zeros, int64_t bytes) {
  const auto blocks = static_cast<unsigned>(bytes / (kBlockWords * sizeof(uint4)));
  ReadWords<<<blocks, kThreads, 0, StreamOf(backend)>>>(reinterpret_cast<uint4*>(zeros));
}

void DoNothing(Backend& backend) { Nothing<<<1, 1, 0, StreamOf(backend)>>>(); }

int64_t FreeVramBytes() {
  size_t free = 0;
  size_t total = 0;
  cudaMemGetInfo(&free, &total);
  return static_cast<int64_t>(free);
}

}  // namespace yoke::cuda

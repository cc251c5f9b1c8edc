// What the hooks of kernels/cuda/pacing.cuh do under a profile; that header states their contracts.
// The compiler includes this one first in every CUDA source.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "tests/profile/memory_model.cuh"
#include "tests/profile/mma_padding.cuh"

#define YOKE_PROFILE

namespace yoke::cuda {

struct ByteRange {
  const void* first;
  int64_t bytes;
};

class PacedReads {
 public:
  __device__ __forceinline__ ~PacedReads() { Await(); }

  // Lines go to the last threads, since the first ones tend to issue the real loads.
  __device__ __forceinline__ void Add(int thread, int threads,
                                      std::initializer_list<ByteRange> ranges) {
#pragma unroll 1
    for (int index = threads - 1 - thread;; index += threads) {
      const uint64_t line = LineAt(ranges, index);
      if (line == 0) return;
      arrival_ = max(arrival_, profile::ReadLine(line));
    }
  }

  __device__ __forceinline__ void Await() const {
    if (arrival_ != 0) profile::SleepUntil(arrival_);
  }

  static __device__ __forceinline__ void Prefetch(int thread, int threads,
                                                  std::initializer_list<ByteRange> ranges) {
    PacedReads reads;
    reads.Add(thread, threads, ranges);
    reads.arrival_ = 0;
  }

 private:
  // Counts through the lines that the ranges touch. Gives 0 past the last.
  static __device__ __forceinline__ uint64_t LineAt(std::initializer_list<ByteRange> ranges,
                                                    int index) {
    uint64_t line = 0;
#pragma unroll
    for (const auto [first, bytes] : ranges) {
      const auto address = reinterpret_cast<uint64_t>(first);
      const uint64_t begin = address / profile::kLineBytes;
      const int lines = bytes > 0 ? (address + bytes - 1) / profile::kLineBytes + 1 - begin : 0;
      if (index >= 0 && index < lines) line = begin + index;
      index -= lines;
    }
    return line;
  }

  profile::Ticks arrival_ = 0;
};

using profile::PadMma;

}  // namespace yoke::cuda

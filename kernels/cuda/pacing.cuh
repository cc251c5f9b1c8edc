// Hooks at the places where kernels load weights or KV, and where they use the tensor cores. They
// compile to nothing, except in a test build that slows the card down to another one's rates: see
// "Profiles" in docs/performance.md.
#pragma once

#include <cstdint>
#include <initializer_list>

#ifndef YOKE_PROFILE
namespace yoke::cuda {

struct ByteRange {
  const void* first;
  int64_t bytes;
};

// The time at which a thread's reads from VRAM or host memory arrive on the imitated card.
class PacedReads {
 public:
  // Waits as Await does.
  __device__ __forceinline__ ~PacedReads() {}

  // Call this where the loads are issued. `threads` threads share the work, each with the same
  // ranges and its own number. It does not wait for the data.
  __device__ __forceinline__ void Add(int /*thread*/, int /*threads*/,
                                      std::initializer_list<ByteRange> /*ranges*/) {}

  // Waits for this thread's part, so it belongs before the barrier that publishes the data.
  __device__ __forceinline__ void Await() const {}

  // A read that occupies the bus and fills the L2 cache, but that nothing waits for.
  static __device__ __forceinline__ void Prefetch(int /*thread*/, int /*threads*/,
                                                  std::initializer_list<ByteRange> /*ranges*/) {}
};

// Follows each m16n8k16 MMA of float16 values, or m16n8k32 MMA of int8 values. The accumulators are
// a lane's float[4], uint32_t[2] of float16 pairs, or int[4], and keep their values.
template <typename Sums>
__device__ __forceinline__ void PadMma(Sums& /*sums*/) {}

}  // namespace yoke::cuda
#endif

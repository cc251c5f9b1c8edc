// Finds where a ranking reaches a target weight, without sorting it.
#pragma once

#include "kernels/cuda/primitives.cuh"

namespace yoke::cuda {

using Key = unsigned long long;  // As CUDA's atomics spell uint64_t.

inline constexpr int kSelectBits = 10;
inline constexpr int kSelectThreads = 1 << kSelectBits;

// The sum of `value` over this thread and all before it.
template <typename T>
YOKE_DEVICE T RunningTotal(T value) {
  __shared__ T of_warp[kWarp];
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T before = __shfl_up_sync(kAllLanes, value, distance);
    if (Lane() >= distance) value += before;
  }
  if (Lane() == kWarp - 1) of_warp[Warp()] = value;
  __syncthreads();
  return value + SumLanes(Lane() < Warp() ? of_warp[Lane()] : 0);
}

// Returns a key such that the candidates at or above it are the fewest best whose weights reach
// `target`, or `low` if all of them together do not. `for_each(visit)` calls visit(key, weight) for
// this thread's candidates; keys are distinct, at most `high`, and ignored if below `low`.
//
// Each round sorts the range into a bucket for each thread, and narrows it to the bucket in which
// the target is reached. Weights are integers, so the order of the atomic additions is immaterial.
// Those of 32 bits are much quicker, since shared memory has no atomic addition for 64.
template <typename Weight, typename ForEach>
YOKE_DEVICE Key SelectThreshold(Key low, Key high, Weight target, ForEach for_each) {
  __shared__ Weight weights[kSelectThreads];
  __shared__ unsigned counts[kSelectThreads];
  __shared__ struct {
    Weight target;
    int bucket;
    bool settled;
  } found;
  for (;;) {
    const int shift = max(64 - __clzll(static_cast<long long>(high - low)) - kSelectBits, 0);
    weights[threadIdx.x] = 0;
    counts[threadIdx.x] = 0;
    __syncthreads();
    for_each([&](Key key, Weight weight) {
      if (key < low || key > high) return;
      atomicAdd(weights + ((high - key) >> shift), weight);
      atomicAdd(counts + ((high - key) >> shift), 1);
    });
    __syncthreads();
    const Weight reached = RunningTotal(weights[threadIdx.x]);
    const Weight before = reached - weights[threadIdx.x];
    const bool here = before < target && reached >= target;
    if (here) found = {target - before, static_cast<int>(threadIdx.x), counts[threadIdx.x] == 1};
    if (!__syncthreads_or(here)) return low;
    high -= static_cast<Key>(found.bucket) << shift;
    low = high - min(high - low, (Key{1} << shift) - 1);
    target = found.target;
    if (found.settled || shift == 0) return low;
  }
}

}  // namespace yoke::cuda

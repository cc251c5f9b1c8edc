// Slows Hopper's tensor cores to a GeForce's rates, by following each MMA with MMAs of zeros. They
// add to the real accumulators, because ptxas removes an MMA whose result is not used.
#pragma once

#include <cstdint>
#include <type_traits>

namespace yoke::profile {

// The smallest MMA of each kind, with `x` for every operand. The clocks in this file are
// nominal ones for a tensor core; profile_bench measures the rates that result.
__device__ __forceinline__ void SmallMma(float (&c)[4], uint32_t x) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4}, {%4}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(x));
}

__device__ __forceinline__ void SmallMma(uint32_t (&c)[2], uint32_t x) {
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%2}, {%2}, {%0,%1};"
      : "+r"(c[0]), "+r"(c[1])
      : "r"(x));
}

__device__ __forceinline__ void SmallMma(int (&c)[4], uint32_t x) {
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%2}, {%0,%1};"
      : "+r"(c[0]), "+r"(c[1])
      : "r"(x));
}

inline constexpr int kSmallMmaClocks = 4;

// What a GeForce's tensor core takes for a whole MMA: 16 x 8 x 16, or 16 x 8 x 32 in int8.
template <typename Sum>
inline constexpr int kGeForceClocks = std::is_same_v<Sum, float> ? 32 : 16;

#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ void WholeMma(float (&c)[4], uint32_t x) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(x));
}

__device__ __forceinline__ void WholeMma(uint32_t (&c)[2], uint32_t x) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%2,%2,%2}, {%2,%2}, {%0,%1};"
      : "+r"(c[0]), "+r"(c[1])
      : "r"(x));
}

__device__ __forceinline__ void WholeMma(int (&c)[4], uint32_t x) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, "
      "{%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(x));
}

template <typename Sum>
inline constexpr int kWholeMmaClocks = 6;

#else
// Turing has only the small MMAs.
template <typename Sum>
inline constexpr int kWholeMmaClocks = (std::is_same_v<Sum, int> ? 4 : 2) * kSmallMmaClocks;

template <typename Sum, int kCount>
__device__ __forceinline__ void WholeMma(Sum (&c)[kCount], uint32_t x) {
#pragma unroll
  for (int clocks = 0; clocks < kWholeMmaClocks<Sum>; clocks += kSmallMmaClocks) {
    SmallMma(c, x);
  }
}
#endif

// Follows a whole MMA.
template <typename Sum, int kCount>
__device__ __forceinline__ void PadMma(Sum (&c)[kCount]) {
  int clocks = kWholeMmaClocks<Sum>;
  if (clocks % kSmallMmaClocks != 0) {
    WholeMma(c, 0);
    clocks *= 2;
  }
#pragma unroll
  for (; clocks < kGeForceClocks<Sum>; clocks += kSmallMmaClocks) SmallMma(c, 0);
}

}  // namespace yoke::profile

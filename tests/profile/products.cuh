// Slows Hopper's tensor cores to a GeForce's rates, by following each product with products of
// zeros. They add to the real sums, because ptxas removes a product whose result is not used.
#pragma once

#include <cstdint>
#include <type_traits>

namespace yoke::profile {

// The smallest product of each kind, with `x` for every operand. The clocks in this file are
// nominal ones for a tensor core; profile_bench measures the rates that result.
__device__ __forceinline__ void SmallProduct(float (&c)[4], uint32_t x) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4}, {%4}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(x));
}

__device__ __forceinline__ void SmallProduct(uint32_t (&c)[2], uint32_t x) {
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%2}, {%2}, {%0,%1};"
      : "+r"(c[0]), "+r"(c[1])
      : "r"(x));
}

__device__ __forceinline__ void SmallProduct(int (&c)[4], uint32_t x) {
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%2}, {%0,%1};"
      : "+r"(c[0]), "+r"(c[1])
      : "r"(x));
}

inline constexpr int kSmallProductClocks = 4;

// What a GeForce's tensor core takes for a whole product: 16 x 8 x 16, or 16 x 8 x 32 in int8.
template <typename Sum>
inline constexpr int kGeForceClocks = std::is_same_v<Sum, float> ? 32 : 16;

#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ void WholeProduct(float (&c)[4], uint32_t x) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(x));
}

__device__ __forceinline__ void WholeProduct(uint32_t (&c)[2], uint32_t x) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%2,%2,%2}, {%2,%2}, {%0,%1};"
      : "+r"(c[0]), "+r"(c[1])
      : "r"(x));
}

__device__ __forceinline__ void WholeProduct(int (&c)[4], uint32_t x) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, "
      "{%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(x));
}

template <typename Sum>
inline constexpr int kWholeProductClocks = 6;

#else
// Turing has only the small products.
template <typename Sum>
inline constexpr int kWholeProductClocks = (std::is_same_v<Sum, int> ? 4 : 2) * kSmallProductClocks;

template <typename Sum, int kCount>
__device__ __forceinline__ void WholeProduct(Sum (&c)[kCount], uint32_t x) {
#pragma unroll
  for (int clocks = 0; clocks < kWholeProductClocks<Sum>; clocks += kSmallProductClocks) {
    SmallProduct(c, x);
  }
}
#endif

// Follows a whole product.
template <typename Sum, int kCount>
__device__ __forceinline__ void PadProduct(Sum (&c)[kCount]) {
  int clocks = kWholeProductClocks<Sum>;
  if (clocks % kSmallProductClocks != 0) {
    WholeProduct(c, 0);
    clocks *= 2;
  }
#pragma unroll
  for (; clocks < kGeForceClocks<Sum>; clocks += kSmallProductClocks) SmallProduct(c, 0);
}

}  // namespace yoke::profile

// Four values in 64 bits, with the precision of float16 and a far greater range.
//
// In trained models, a few of an expert's outputs exceed float16's range, and float32 would double
// the largest buffer of a prompt and its traffic. So the four are divided by a power of 16 that
// brings them below 1. The top bit of each float16's exponent is then zero, and those four bits
// hold the power.
#pragma once

#include "kernels/cuda/primitives.cuh"

namespace yoke::cuda {

inline constexpr uint32_t kPowerBits = 0x40004000;  // In a pair of float16 values.
inline constexpr int kPowerOfNan = 15;

// All four come back as NaN if one is NaN, or if their magnitudes add up to 2^56.
YOKE_DEVICE uint2 PackScaledQuad(float4 v) {
  const float bound = fabsf(v.x) + fabsf(v.y) + (fabsf(v.z) + fabsf(v.w));
  // With a biased exponent of e, bound < 2^(e - 126), and so the power is (e - 123) / 4.
  const int power = min(max((__float_as_int(bound) - (123 << 23)) >> 25, 0), kPowerOfNan);
  v = v * __int_as_float((127 - 4 * power) << 23);
  const auto spread = [](uint32_t two_bits) { return two_bits * (1 << 14 | 1 << 29) & kPowerBits; };
  return {PackHalves(v.x, v.y) | spread(power), PackHalves(v.z, v.w) | spread(power >> 2)};
}

YOKE_DEVICE float4 UnpackScaledQuad(uint2 bits) {
  const auto gather = [](uint32_t pair) { return (pair >> 14 & 1) | (pair >> 29 & 2); };
  const int power = static_cast<int>(gather(bits.x) | gather(bits.y) << 2);
  return UnpackHalves(uint2{bits.x & ~kPowerBits, bits.y & ~kPowerBits}) *
         (power == kPowerOfNan ? NAN : __int_as_float((127 + 4 * power) << 23));
}

}  // namespace yoke::cuda

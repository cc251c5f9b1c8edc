// The 16-bit form in which a prompt's all-reduce sends floats: eight 15-bit integers that share an
// exponent. Unlike float16 it cannot overflow, and it keeps six more bits than bfloat16 does.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/portable.h"

namespace yoke {

inline constexpr int kPackedTerms = 8;

// Each code's low bit is a bit of the largest value's biased exponent.
struct alignas(16) PackedTerms {
  int16_t codes[kPackedTerms];
};

namespace packed_terms {

inline constexpr int kBits = 14;  // Of a magnitude.
inline constexpr int kBias = 127;
inline constexpr int kMantissaBits = 23;
inline constexpr int kNotFinite = 255;

YOKE_PORTABLE float PowerOfTwo(int exponent) {
  return std::bit_cast<float>((exponent + kBias) << kMantissaBits);
}

}  // namespace packed_terms

// The error is at most 2^-14 of the largest magnitude's power of two, rounded up, or 2^-126. If a
// value is not finite, all eight become NaNs.
YOKE_PORTABLE PackedTerms PackTerms(const float (&values)[kPackedTerms]) {
  using namespace packed_terms;
  constexpr float kLargestCode = (1 << kBits) - 1;
  int exponent = kBits;  // With a lower one, the unit would be subnormal.
  YOKE_UNROLL
  for (const float value : values) {
    const int own = std::bit_cast<int32_t>(value) >> kMantissaBits & kNotFinite;
    exponent = own > exponent ? own : exponent;
  }
  const float scale = PowerOfTwo(kBias + kBits - 1 - exponent);
  PackedTerms packed = {};
  YOKE_UNROLL
  for (int i = 0; i < kPackedTerms; ++i) {
    const float code = fminf(fmaxf(rintf(values[i] * scale), -kLargestCode), kLargestCode);
    packed.codes[i] = static_cast<int16_t>(2 * static_cast<int>(code) + (exponent >> i & 1));
  }
  return packed;
}

// The products are exact, so fusing them with the additions changes no bit.
YOKE_PORTABLE void AddTerms(const PackedTerms& packed, float (&sums)[kPackedTerms]) {
  using namespace packed_terms;
  int exponent = 0;
  YOKE_UNROLL
  for (int i = 0; i < kPackedTerms; ++i) exponent |= (packed.codes[i] & 1) << i;
  const float unit = exponent == kNotFinite ? NAN : PowerOfTwo(exponent - kBias - kBits + 1);
  YOKE_UNROLL
  for (int i = 0; i < kPackedTerms; ++i) sums[i] += static_cast<float>(packed.codes[i] >> 1) * unit;
}

}  // namespace yoke

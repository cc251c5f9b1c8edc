// How both back ends round activations to float16, and keys and values to 8 bits.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "common/base/op_limits.h"
#include "kernels/formats/tile.h"

namespace yoke {

inline constexpr float kLargestHalf = 65504;

// Keeps an outlier within float16's range. What is not finite becomes a NaN, which then reaches the
// logits and fails the request.
YOKE_PORTABLE float Saturate(float value, float limit = kLargestHalf) {
  return fmaf(value, 0, fminf(fmaxf(value, -limit), limit));
}

// Saturates, and rounds to the nearest float16.
YOKE_PORTABLE uint16_t FloatToHalf(float value) {
  value = Saturate(value);
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half(value));
#else
  if (std::isnan(value)) return 0x7E00;
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000U;
  const float size = std::fabs(value);
  if (size < 0x1p-14F) return sign | static_cast<uint32_t>(std::nearbyint(size * 0x1p24F));
  const auto bits = std::bit_cast<uint32_t>(size);
  return sign | (bits - 0x38000000U + 0xFFFU + (bits >> 13 & 1)) >> 13;
#endif
}

// Magnitudes are compared as these integers, so that a NaN is the largest.
YOKE_PORTABLE uint32_t MagnitudeBits(float value) { return std::bit_cast<uint32_t>(fabsf(value)); }

// Turns a group's values into 8-bit codes. No code times the scale overflows a float16. If a value
// is not finite, the scale is a NaN.
class KvCoder {
 public:
  // `largest` is the group's largest MagnitudeBits.
  YOKE_PORTABLE explicit KvCoder(uint32_t largest)
      : scale_(FloatToHalf(Saturate(std::bit_cast<float>(largest), 65000) / 127)),
        inverse_(scale_ == 0 ? 0 : 1 / formats::HalfToFloat(scale_)) {}

  static YOKE_PORTABLE KvCoder For(const float* group) {
    uint32_t largest = 0;
    for (int i = 0; i < kKvGroupValues; ++i) largest = std::max(largest, MagnitudeBits(group[i]));
    return KvCoder(largest);
  }

  YOKE_PORTABLE uint16_t scale() const { return scale_; }
  YOKE_PORTABLE int8_t Code(float value) const {
    return static_cast<int8_t>(rintf(fminf(fmaxf(value * inverse_, -127.0F), 127.0F)));
  }

 private:
  uint16_t scale_;
  float inverse_;
};

}  // namespace yoke

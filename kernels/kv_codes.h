// How both back ends round keys and values for the cache.
#pragma once

#include <bit>
#include <cmath>

#include "common/base/op_limits.h"
#include "kernels/formats/tile.h"

namespace yoke {

// Rounds to the nearest finite float16.
YOKE_PORTABLE uint16_t FloatToHalf(float value) {
  value = fminf(fmaxf(value, -65504.0F), 65504.0F);
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half(value));
#else
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000U;
  const float size = std::fabs(value);
  if (size < 0x1p-14F) return sign | static_cast<uint32_t>(std::nearbyint(size * 0x1p24F));
  const auto bits = std::bit_cast<uint32_t>(size);
  return sign | (bits - 0x38000000U + 0xFFFU + (bits >> 13 & 1)) >> 13;
#endif
}

// Turns a group's values into 8-bit codes. No code times the scale overflows a float16.
class KvCoder {
 public:
  YOKE_PORTABLE explicit KvCoder(float largest)
      : scale_(FloatToHalf(fminf(largest, 65000.0F) / 127)),
        inverse_(scale_ == 0 ? 0 : 1 / formats::HalfToFloat(scale_)) {}

  static YOKE_PORTABLE KvCoder For(const float* group) {
    float largest = 0;
    for (int i = 0; i < kKvGroupValues; ++i) largest = fmaxf(largest, fabsf(group[i]));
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

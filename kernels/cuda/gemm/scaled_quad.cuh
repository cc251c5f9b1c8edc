// Four float16 values that share a power of two, which gives them the range of float32.
//
// In trained models, a few of an expert's outputs exceed float16's range, and float32 would double
// the largest buffer of prefill and its traffic.
#pragma once

#include "kernels/cuda/primitives.cuh"

namespace yoke::cuda {

struct ScaledQuad {
  uint2 halves;
  uint8_t exponent;  // 0 for values below 2^15.

  static YOKE_DEVICE ScaledQuad Of(float4 v) {
    constexpr int kBias = 127;
    const float largest = fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
    const int exponent = max((__float_as_int(largest) >> 23) - (kBias + 14), 0);
    v = v * __int_as_float((kBias - exponent) << 23);
    return {{PackHalves(v.x, v.y), PackHalves(v.z, v.w)}, static_cast<uint8_t>(exponent)};
  }

  YOKE_DEVICE float4 values() const {
    return UnpackHalves(halves) * __int_as_float(__float_as_int(1.0F) + (exponent << 23));
  }
};

}  // namespace yoke::cuda

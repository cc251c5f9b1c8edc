// A row of a delta net's state, or a key, spread over the registers of a few lanes.
#pragma once

#include "kernels/cuda/primitives.cuh"

namespace yoke::cuda {

inline constexpr int kValueLanes = 8;

template <int kHeadDim>
struct LaneQuads {
  static constexpr int kCount = kHeadDim / 4 / kValueLanes;
  float4 quads[kCount] = {};

  YOKE_DEVICE void Load(const float* whole) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) quads[i] = reinterpret_cast<const float4*>(whole)[Index(i)];
  }

  YOKE_DEVICE void Store(float* whole) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) reinterpret_cast<float4*>(whole)[Index(i)] = quads[i];
  }

  YOKE_DEVICE float Dot(const LaneQuads& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum = AddDot(sum, quads[i], other.quads[i]);
    return SumLanes<kValueLanes>(sum);
  }

  YOKE_DEVICE void Multiply(const LaneQuads& other) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) quads[i] = quads[i] * other.quads[i];
  }

  YOKE_DEVICE void Add(const LaneQuads& other, float factor) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) quads[i] = quads[i] + other.quads[i] * factor;
  }

  static YOKE_DEVICE int Index(int i) { return i * kValueLanes + Lane() % kValueLanes; }
};

}  // namespace yoke::cuda

// A group of activations in 8 bits, and its product with a group of quantised weights.
#pragma once

#include "kernels/cuda/primitives.cuh"
#include "kernels/formats/tile.h"

namespace yoke::cuda {

// Eight consecutive values, which is what a thread stages at a time.
struct Piece {
  float4 low, high;

  static YOKE_DEVICE Piece At(const float* values, int piece) {
    const float4* quads = reinterpret_cast<const float4*>(values) + 2 * piece;
    return {quads[0], quads[1]};
  }

  YOKE_DEVICE Piece operator+(const Piece& other) const {
    return {low + other.low, high + other.high};
  }
  YOKE_DEVICE Piece operator*(const Piece& other) const {
    return {low * other.low, high * other.high};
  }
  YOKE_DEVICE Piece operator*(float factor) const { return {low * factor, high * factor}; }
  YOKE_DEVICE float Squares() const { return AddDot(0, low, low) + AddDot(0, high, high); }

  // Applies `f` to each value, or to it and the same value of each of `others`.
  template <typename F, typename... Pieces>
  YOKE_DEVICE Piece Map(F f, const Pieces&... others) const {
    const auto quad = [f](auto... v) { return float4{f(v.x...), f(v.y...), f(v.z...), f(v.w...)}; };
    return {quad(low, others.low...), quad(high, others.high...)};
  }
};

// At 48 bytes apart, eight lanes' groups lie in different banks.
struct StagedGroup {
  int4 codes[2];
  float4 factors;  // The scale, then the sums of the first half, the second half and all.
};

// Stores a piece among `groups`, if it `exists`. The whole warp calls this, and four neighbouring
// lanes hold a group.
YOKE_DEVICE void Quantise(const Piece& values, uint32_t piece, bool exists, StagedGroup* groups) {
  const auto largest = [](float4 v) {
    return max(max(MagnitudeBits(v.x), MagnitudeBits(v.y)),
               max(MagnitudeBits(v.z), MagnitudeBits(v.w)));
  };
  const float scale =
      __uint_as_float(MaxLanes<4>(max(largest(values.low), largest(values.high)))) * (1.0F / 127);
  const float inverse = __frcp_rn(fmaxf(scale, 1e-30F));
  const auto pack = [inverse](float4 v) {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
    const auto code = [inverse](float x) { return __float_as_uint(fmaf(x, inverse, 0x1.8p23F)); };
    return static_cast<int>(__byte_perm(__byte_perm(code(v.x), code(v.y), 0x40),
                                        __byte_perm(code(v.z), code(v.w), 0x40), 0x5410));
  };
  const int2 packed = {pack(values.low), pack(values.high)};
  constexpr int kOnes = 0x01010101;
  const int first = SumLanes<2>(__dp4a(packed.x, kOnes, __dp4a(packed.y, kOnes, 0)));
  const int second = __shfl_xor_sync(kAllLanes, first, 2);
  if (!exists) return;
  StagedGroup& group = groups[piece / 4];
  reinterpret_cast<int2*>(group.codes)[piece % 4] = packed;
  if (piece % 4 != 0) return;
  group.factors = float4{1, static_cast<float>(first), static_cast<float>(second),
                         static_cast<float>(first + second)} *
                  scale;
}

// The default form suits a tile of any format.
template <bool kSplitScale = true, bool kHasOffset = true>
YOKE_DEVICE float Dot(const formats::Tile& tile, const StagedGroup& x) {
  const auto dot = [](const uint32_t* codes, int4 x, int sum) {
    sum = __dp4a(static_cast<int>(codes[0]), x.x, sum);
    sum = __dp4a(static_cast<int>(codes[1]), x.y, sum);
    sum = __dp4a(static_cast<int>(codes[2]), x.z, sum);
    return __dp4a(static_cast<int>(codes[3]), x.w, sum);
  };
  const float4 factors = x.factors;
  const int first = dot(tile.codes, x.codes[0], 0);
  if constexpr (kSplitScale) {
    const float second = tile.scale[1] * static_cast<float>(dot(tile.codes + 4, x.codes[1], 0));
    const float sum = fmaf(tile.scale[0], static_cast<float>(first), second) * factors.x;
    return kHasOffset ? fmaf(tile.offset[1], factors.z, fmaf(tile.offset[0], factors.y, sum)) : sum;
  } else {
    const float sum =
        tile.scale[0] * factors.x * static_cast<float>(dot(tile.codes + 4, x.codes[1], first));
    return kHasOffset ? fmaf(tile.offset[0], factors.w, sum) : sum;
  }
}

}  // namespace yoke::cuda

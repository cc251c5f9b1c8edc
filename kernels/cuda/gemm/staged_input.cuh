// Brings a GEMV's input into shared memory: as floats for float weights, and for quantised ones in
// 8 bits with a scale for each group.
#pragma once

#include "kernels/cuda/gemm/gemv_shape.h"
#include "kernels/cuda/primitives.cuh"

namespace yoke::cuda {

// The warp with the least of the input to load, which gets the block's serial work.
inline constexpr int kIdlestWarp = kGemvThreads / kWarp - 1;

// Normalised rows if `halves` is null, and otherwise float16 values.
struct GemvInput {
  Normed normed;
  const half* halves;
};

// A thread takes pieces of 8 values. The division by the RMS is left to the epilogue, which saves a
// barrier.
class StagedInput {
 public:
  // For `vectors` consecutive vectors from number `first` on. Reads only the norm's weights.
  YOKE_DEVICE StagedInput(const GemvShape& shape, const GemvInput& input, int first, int vectors)
      : shape_(shape),
        input_(input),
        groups_(vectors * shape.groups),
        first_piece_(first * shape.groups * 4) {
    if (input.halves == nullptr) weights_ = ReadWeights(threadIdx.x);
  }

  // Whole warps iterate together, since neighbouring lanes exchange their maxima.
  YOKE_DEVICE void Load() {
    if (input_.halves != nullptr) {
      uint4 next = ReadHalves(threadIdx.x);
#pragma unroll 1
      for (int piece = threadIdx.x; piece - Lane() < 4 * groups_; piece += kGemvThreads) {
        const uint4 bits = next;
        next = ReadHalves(piece + kGemvThreads);
        Store(piece, {UnpackHalves(uint2{bits.x, bits.y}), UnpackHalves(uint2{bits.z, bits.w})});
      }
      return;
    }
    float squares = 0;
#pragma unroll 1
    for (int piece = threadIdx.x; piece - Lane() < 4 * groups_; piece += kGemvThreads) {
      const Piece values = ReadFloats(input_.normed.rows.data, first_piece_, piece);
      if (piece >= kGemvThreads) weights_ = ReadWeights(piece);
      squares += AddDot(0, values.low, values.low) + AddDot(0, values.high, values.high);
      Store(piece, {values.low * weights_.low, values.high * weights_.high});
    }
    Squares()[threadIdx.x] = squares;
  }

  // Comes between two barriers, after Load and before scale().
  YOKE_DEVICE void FindScale() const {
    if (Warp() != kIdlestWarp || input_.halves != nullptr) return;
    float4 sums = {};
#pragma unroll
    for (int i = 0; i < kGemvThreads / 4; i += kWarp) {
      sums = sums + reinterpret_cast<const float4*>(Squares())[i + Lane()];
    }
    const float squares = SumLanes(sums.x + sums.y + (sums.z + sums.w));
    const Normed& normed = input_.normed;
    if (Lane() == 0)
      Scale() = normed.divides ? InverseRms(squares, normed.rows.width, normed.epsilon) : 1;
  }

  // What dot products with this input must be multiplied by.
  YOKE_DEVICE float scale() const { return input_.halves != nullptr ? 1 : Scale(); }

  YOKE_DEVICE const float4* floats() const { return Shared<float4>(shape_.floats); }
  // Codes 16 * half to 16 * half + 15 of each group.
  YOKE_DEVICE int4* codes(int half) const { return Shared<int4>(shape_.codes) + half * groups_; }
  // Each group's scale, then the sums of its first half, its second half and all of it.
  YOKE_DEVICE float4* factors() const { return Shared<float4>(shape_.codes) + 2 * groups_; }

 private:
  struct Piece {
    float4 low, high;
  };

  static YOKE_DEVICE float* Squares() {
    __shared__ __align__(16) float squares[kGemvThreads];
    return squares;
  }

  static YOKE_DEVICE float& Scale() {
    __shared__ float scale;
    return scale;
  }

  YOKE_DEVICE Piece ReadFloats(const float* values, int first, int piece) const {
    if (piece >= 4 * groups_) return {};
    const float4* quads = reinterpret_cast<const float4*>(values) + 2 * (first + piece);
    return {quads[0], quads[1]};
  }

  YOKE_DEVICE Piece ReadWeights(int piece) const {
    if (input_.normed.weights == nullptr) return {{1, 1, 1, 1}, {1, 1, 1, 1}};
    return ReadFloats(input_.normed.weights, 0, piece);
  }

  YOKE_DEVICE uint4 ReadHalves(int piece) const {
    if (piece >= 4 * groups_) return {};
    return reinterpret_cast<const uint4*>(input_.halves)[first_piece_ + piece];
  }

  YOKE_DEVICE void Store(int piece, const Piece& values) const {
    if (shape_.floats >= 0 && piece < 4 * groups_) Shared<Piece>(shape_.floats)[piece] = values;
    if (shape_.codes >= 0) Quantise(piece, values);
  }

  // Four neighbouring lanes hold a group.
  YOKE_DEVICE void Quantise(uint32_t piece, const Piece& values) const {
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
    if (piece >= 4 * groups_) return;
    reinterpret_cast<int2*>(codes(piece / 2 % 2) + piece / 4)[piece % 2] = packed;
    if (piece % 4 != 0) return;
    factors()[piece / 4] = float4{1, static_cast<float>(first), static_cast<float>(second),
                                  static_cast<float>(first + second)} *
                           scale;
  }

  const GemvShape& shape_;
  const GemvInput& input_;
  const int groups_;
  const int first_piece_;
  Piece weights_;
};

}  // namespace yoke::cuda

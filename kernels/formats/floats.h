// The float formats. A "block" of these is one group.
#pragma once

#include "kernels/formats/tile.h"

namespace yoke::formats {

// Moves each of two E4M3 codes, which lie in bytes 0 and 2, into the bits of a float16 that is
// kE4m3Shrinking times smaller. That is exact, subnormals included, and NaN stays NaN.
inline constexpr float kE4m3Shrinking = 256;
YOKE_PORTABLE uint32_t ShrunkHalves(uint32_t codes) {
  const uint32_t magnitudes = codes << 7 & 0x3F803F80U;
  return magnitudes | (codes << 8 & 0x80008000U) | ((magnitudes + 0x00800080U) & 0x40004000U);
}

#ifdef __CUDACC__
// Four E4M3 codes as float16.
__device__ __forceinline__ uint2 E4m3ToHalves(uint32_t codes) {
  const auto two = [](uint32_t pair) {
#if __CUDA_ARCH__ >= 890
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(pair)));
    return halves;
#else
    const uint32_t shrunk = ShrunkHalves(__byte_perm(pair, 0, 0x4140));
    const half2 halves =
        __hmul2(reinterpret_cast<const half2&>(shrunk), __float2half2_rn(kE4m3Shrinking));
    return reinterpret_cast<const uint32_t&>(halves);
#endif
  };
  return {two(codes), two(codes >> 16)};
}
#endif

template <WeightType kFloatType>
struct FloatFormat {
  static constexpr WeightType kType = kFloatType;
  static constexpr TileForm kForm = {};
  using Group = GroupBits<WeightBytes(kType, kGroupWeights) / 4>;
  using Head = HeadBits<0>;

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int /*group*/) {
    Group bits = {};
    memcpy(bits.words, block, sizeof(bits.words));
    return bits;
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* /*block*/) { return {}; }

  static YOKE_PORTABLE FloatTile Unpack(const Group& bits, const Head& /*head*/, int /*group*/) {
    FloatTile tile;
    YOKE_UNROLL
    for (int i = 0; i < kGroupWeights; ++i) {
      if constexpr (kType == WeightType::kF32) {
        tile.weights[i] = std::bit_cast<float>(bits.words[i]);
      } else if constexpr (kType == WeightType::kF16) {
        tile.weights[i] = HalfToFloat(bits.words[i / 2] >> i % 2 * 16);
      } else if constexpr (kType == WeightType::kF8_E4M3) {
        tile.weights[i] =
            HalfToFloat(ShrunkHalves(bits.words[i / 4] >> i % 4 * 8)) * kE4m3Shrinking;
      } else {
        const uint32_t pair = bits.words[i / 2];
        tile.weights[i] = std::bit_cast<float>(i % 2 == 0 ? pair << 16 : pair & 0xFFFF0000U);
      }
    }
    return tile;
  }
};

struct F32 : FloatFormat<WeightType::kF32> {};
struct F16 : FloatFormat<WeightType::kF16> {};
struct BF16 : FloatFormat<WeightType::kBF16> {};
struct F8_E4M3 : FloatFormat<WeightType::kF8_E4M3> {};

}  // namespace yoke::formats

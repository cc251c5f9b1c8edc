// The float formats. A "block" of these is one group.
#pragma once

#include "kernels/formats/tile.h"

namespace yoke::formats {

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

}  // namespace yoke::formats

// The formats with one float16 scale for a short block of evenly spaced codes.
#pragma once

#include "kernels/formats/tile.h"

namespace yoke::formats {

// Block: d, then 64 bit pairs in order. Weight = d * (code - 1).
struct Q2_0 {
  static constexpr WeightType kType = WeightType::kQ2_0;
  static constexpr TileForm kForm = {.has_offset = true};
  using Group = GroupBits<2>;
  using Head = HeadBits<2>;

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    Group bits = {};
    for (int i = 0; i < 8; ++i) {
      const uint32_t byte = block[2 + 8 * group + i];
      const uint32_t codes = (byte | byte << 6 | byte << 12 | byte << 18) & 0x03030303U;
      bits.words[i / 4] |= codes << i % 4 * 2;
    }
    return bits;
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* block) { return {{ReadWord<2>(block)}}; }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int /*group*/) {
    Tile tile;
    UnpackPairs(bits.words, tile.codes);
    const float scale = HalfToFloat(head.words[0]);
    SetScale(tile, scale, -scale);
    return tile;
  }
};

// Block: d, m if `kHasMin`, a word of fifth bits if `kBits` is 5, 16 bytes of nibbles.
// Weight = d * code + m, where a missing m centres the codes on zero.
template <WeightType kNibbleType, int kBits, bool kHasMin>
struct NibbleFormat {
  static constexpr WeightType kType = kNibbleType;
  static constexpr TileForm kForm = {.has_offset = true};
  using Group = GroupBits<kBits>;  // Nibbles, then any fifth bits.
  using Head = HeadBits<kHasMin ? 4 : 2>;

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int /*group*/) {
    Group bits = {};
    memcpy(bits.words, block + Head::kBytes + 4 * (kBits - 4), 16);
    if constexpr (kBits == 5) {
      const uint32_t fifths = ReadWord(block + Head::kBytes);
      for (int i = 0; i < 8; ++i) bits.words[4] |= SpreadBits(fifths >> 4 * i) << i;
    }
    return bits;
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* block) {
    return {{ReadWord<Head::kBytes>(block)}};
  }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int /*group*/) {
    Tile tile;
    UnpackNibbles(bits.words, tile.codes);
    if constexpr (kBits == 5) AddBitPlane<4>(bits.words[4], tile.codes);
    constexpr float kMiddle = 1 << (kBits - 1);
    const float scale = HalfToFloat(head.words[0]);
    SetScale(tile, scale, kHasMin ? HalfToFloat(head.words[0] >> 16) : -kMiddle * scale);
    return tile;
  }
};

struct Q4_0 : NibbleFormat<WeightType::kQ4_0, 4, false> {};
struct Q4_1 : NibbleFormat<WeightType::kQ4_1, 4, true> {};
struct Q5_0 : NibbleFormat<WeightType::kQ5_0, 5, false> {};
struct Q5_1 : NibbleFormat<WeightType::kQ5_1, 5, true> {};

// Block: d, then 32 signed bytes. Weight = d * code.
struct Q8_0 {
  static constexpr WeightType kType = WeightType::kQ8_0;
  static constexpr TileForm kForm = {.is_signed = true};
  using Group = GroupBits<8>;
  using Head = HeadBits<2>;

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int /*group*/) {
    Group bits = {};
    memcpy(bits.words, block + 2, sizeof(bits.words));
    return bits;
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* block) { return {{ReadWord<2>(block)}}; }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int /*group*/) {
    Tile tile;
    YOKE_UNROLL
    for (int i = 0; i < 8; ++i) tile.codes[i] = bits.words[i];
    SetScale(tile, HalfToFloat(head.words[0]));
    return tile;
  }
};

}  // namespace yoke::formats

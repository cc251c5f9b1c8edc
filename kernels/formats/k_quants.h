// The K formats: blocks of 256 weights, with a small integer scale for each 16 or 32 of them.
#pragma once

#include "kernels/formats/tile.h"

namespace yoke::formats {  // NOLINTBEGIN(*-implicit-widening-*): offsets within a block are tiny.

// In the file, groups 4n to 4n + 3 are the bit pairs of the same 32 bytes. Arranges one group for
// UnpackPairs.
YOKE_PORTABLE void ReadPairs(const uint8_t* pairs, int group, uint32_t* words) {
  const uint8_t* bytes = pairs + group / 4 * 32;
  for (int i = 0; i < 8; ++i) {
    words[i / 4] |= (ReadWord(bytes + 4 * i) >> group % 4 * 2 & 0x03030303U) << i % 4 * 2;
  }
}

// In the file, group n has bit n of each of 32 bytes. Arranges one group for AddBitPlane.
YOKE_PORTABLE uint32_t ReadBitPlane(const uint8_t* bytes, int group) {
  uint32_t plane = 0;
  for (int i = 0; i < 8; ++i) plane |= (ReadWord(bytes + 4 * i) >> group & 0x01010101U) << i;
  return plane;
}

// Block: 16 bytes of 4-bit scales and mins, 64 bytes of bit pairs, d, dmin.
// Weight = d * scale * code - dmin * min.
struct Q2_K {
  static constexpr WeightType kType = WeightType::kQ2_K;
  static constexpr TileForm kForm = {.has_offset = true, .split_scale = true};
  using Group = GroupBits<2, 2>;  // Bit pairs; the scale and min of each half.
  using Head = HeadBits<4>;

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    Group bits = {.side = ReadWord<2>(block + 2 * group)};
    ReadPairs(block + 16, group, bits.words);
    return bits;
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* block) { return {{ReadWord(block + 80)}}; }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int /*group*/) {
    Tile tile;
    UnpackPairs(bits.words, tile.codes);
    YOKE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t byte = bits.side >> 8 * half;
      tile.scale[half] = HalfToFloat(head.words[0]) * static_cast<float>(byte & 15);
      tile.offset[half] = -HalfToFloat(head.words[0] >> 16) * static_cast<float>(byte >> 4 & 15);
    }
    return tile;
  }
};

// Block: 32 bytes of high bits, 64 of bit pairs, 12 of 6-bit scales, d.
// Weight = d * (scale - 32) * (code - 4).
struct Q3_K {
  static constexpr WeightType kType = WeightType::kQ3_K;
  static constexpr TileForm kForm = {.has_offset = true, .split_scale = true};
  using Group = GroupBits<3, 1>;  // Bit pairs, then high bits; the low nibbles of two scales.
  using Head = HeadBits<6>;       // The top two bits of each scale; d.

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    const uint32_t scales = ReadWord<2>(block + 96 + group % 4 * 2) >> group / 4 * 4;
    Group bits = {.side = (scales & 15) | (scales >> 4 & 0xF0)};
    ReadPairs(block + 32, group, bits.words);
    bits.words[2] = ReadBitPlane(block, group);
    return bits;
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* block) {
    Head head = {{0, ReadWord<2>(block + 108)}};
    for (int i = 0; i < 16; ++i) head.words[0] |= (block[104 + i % 4] >> i / 4 * 2 & 3U) << 2 * i;
    return head;
  }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int group) {
    Tile tile;
    UnpackPairs(bits.words, tile.codes);
    AddBitPlane<2>(bits.words[2], tile.codes);
    const uint32_t tops = head.words[0] >> 4 * group;
    YOKE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t scale = (bits.side >> 4 * half & 15) | (tops << (4 - 2 * half) & 48);
      tile.scale[half] = HalfToFloat(head.words[1]) * (static_cast<float>(scale) - 32);
      tile.offset[half] = -4 * tile.scale[half];
    }
    return tile;
  }
};

// Block: d, dmin, 12 bytes of 6-bit scales and mins, 128 bytes of nibbles.
// Weight = d * scale * code - dmin * min.
struct Q4_K {
  static constexpr WeightType kType = WeightType::kQ4_K;
  static constexpr TileForm kForm = {.has_offset = true};
  using Group = GroupBits<4, 1>;  // Nibbles; the scale, under the min's top two bits.
  using Head = HeadBits<8>;       // d and dmin; the low nibble of each min.

  // `which` is 0 for the scale and 1 for the min.
  static YOKE_PORTABLE uint32_t SixBits(const uint8_t* block, int group, int which) {
    const uint8_t* packed = block + 4;
    if (group < 4) return packed[group + 4 * which] & 63;
    return (packed[group + 4] >> 4 * which & 15) | (packed[group - 4 + 4 * which] >> 6) << 4;
  }

  // In the file, groups 2n and 2n + 1 are the low and high nibbles of the same 32 bytes.
  static YOKE_PORTABLE void ReadNibbles(const uint8_t* nibbles, int group, uint32_t* words) {
    const uint8_t* bytes = nibbles + group / 2 * 32;
    const int shift = group % 2 * 4;
    for (int i = 0; i < 4; ++i) {
      words[i] = (ReadWord(bytes + 4 * i) >> shift & 0x0F0F0F0FU) |
                 (ReadWord(bytes + 16 + 4 * i) >> shift & 0x0F0F0F0FU) << 4;
    }
  }

  static YOKE_PORTABLE uint32_t ReadSide(const uint8_t* block, int group) {
    return SixBits(block, group, 0) | SixBits(block, group, 1) >> 4 << 6;
  }

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    Group bits = {.side = ReadSide(block, group)};
    ReadNibbles(block + 16, group, bits.words);
    return bits;
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* block) {
    Head head = {{ReadWord(block), 0}};
    for (int group = 0; group < 8; ++group) {
      head.words[1] |= (SixBits(block, group, 1) & 15) << 4 * group;
    }
    return head;
  }

  static YOKE_PORTABLE void UnpackScales(uint32_t side, const Head& head, int group, Tile& tile) {
    const uint32_t min = (head.words[1] >> 4 * group & 15) | (side >> 2 & 48);
    tile.scale[0] = tile.scale[1] = HalfToFloat(head.words[0]) * static_cast<float>(side & 63);
    tile.offset[0] = tile.offset[1] = -HalfToFloat(head.words[0] >> 16) * static_cast<float>(min);
  }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int group) {
    Tile tile;
    UnpackNibbles(bits.words, tile.codes);
    UnpackScales(bits.side, head, group, tile);
    return tile;
  }
};

// Q4_K with 32 bytes of fifth bits before the nibbles.
struct Q5_K {
  static constexpr WeightType kType = WeightType::kQ5_K;
  static constexpr TileForm kForm = {.has_offset = true};
  using Group = GroupBits<5, 1>;  // Nibbles, then fifth bits; the side of Q4_K.
  using Head = Q4_K::Head;

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    Group bits = {.side = Q4_K::ReadSide(block, group)};
    Q4_K::ReadNibbles(block + 48, group, bits.words);
    bits.words[4] = ReadBitPlane(block + 16, group);
    return bits;
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* block) { return Q4_K::ReadHead(block); }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int group) {
    Tile tile;
    UnpackNibbles(bits.words, tile.codes);
    AddBitPlane<4>(bits.words[4], tile.codes);
    Q4_K::UnpackScales(bits.side, head, group, tile);
    return tile;
  }
};

// Block: 128 bytes of low nibbles, 64 of high bit pairs, 16 signed scales, d.
// Weight = d * scale * (code - 32).
struct Q6_K {
  static constexpr WeightType kType = WeightType::kQ6_K;
  static constexpr TileForm kForm = {.has_offset = true, .split_scale = true};
  using Group = GroupBits<6, 2>;  // Nibbles, then a word of bit pairs for each half; two scales.
  using Head = HeadBits<2>;

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    const int quarter = group % 4;
    const uint8_t* low = block + group / 4 * 64 + quarter % 2 * 32;
    const uint8_t* high = block + 128 + group / 4 * 32;
    Group bits = {.side = ReadWord<2>(block + 192 + 2 * group)};
    for (int i = 0; i < 8; ++i) {
      const uint32_t nibbles = ReadWord(low + 4 * i) >> quarter / 2 * 4 & 0x0F0F0F0FU;
      const uint32_t pairs = ReadWord(high + 4 * i) >> 2 * quarter & 0x03030303U;
      bits.words[i % 4] |= nibbles << i / 4 * 4;
      bits.words[4 + i / 4] |= pairs << i % 4 * 2;
    }
    return bits;
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* block) { return {{ReadWord<2>(block + 208)}}; }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int /*group*/) {
    Tile tile;
    UnpackNibbles(bits.words, tile.codes);
    YOKE_UNROLL
    for (int i = 0; i < 8; ++i) {
      tile.codes[i] |= std::rotl(bits.words[4 + i / 4], 4 - i % 4 * 2) & 0x30303030U;
    }
    YOKE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto scale = static_cast<int8_t>(bits.side >> 8 * half);
      tile.scale[half] = HalfToFloat(head.words[0]) * static_cast<float>(scale);
      tile.offset[half] = -32 * tile.scale[half];
    }
    return tile;
  }
};

}  // namespace yoke::formats
// NOLINTEND(*-implicit-widening-*)

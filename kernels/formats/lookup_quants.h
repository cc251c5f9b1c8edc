// The formats whose nibbles index a table of 16 unevenly spaced values.
#pragma once

#include <array>

#include "kernels/formats/tile.h"

namespace yoke::formats {  // NOLINTBEGIN(*-implicit-widening-*): offsets within a block are tiny.

inline constexpr std::array<int8_t, 16> kIq4Values = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                      1,    13,   25,  38,  53,  69,  89,  113};

// Twice the E2M1 values, plus kFp4Zero.
inline constexpr int kFp4Zero = 12;
inline constexpr std::array<int8_t, 16> kFp4Codes = {12, 13, 14, 15, 16, 18, 20, 24,
                                                     12, 11, 10, 9,  8,  6,  4,  0};

// A table of 16 bytes as two of 8, such that a look-up is the XOR of two permutes. The permute of
// the other half gives only a sign, which is why entries i and i + 8 must have equal signs.
struct SplitTable {
  uint64_t low = 0;
  uint64_t high = 0;

  constexpr explicit SplitTable(const std::array<int8_t, 16>& values) {
    for (int i = 0; i < 8; ++i) {
      const int sign = values[i] < 0 ? 0xFF : 0;
      low |= uint64_t{static_cast<uint8_t>(values[i])} << 8 * i;
      high |= uint64_t{static_cast<uint8_t>(values[i + 8] ^ sign)} << 8 * i;
    }
  }
};

// Looks up 32 nibbles that lie in order.
YOKE_PORTABLE void LookUpNibbles(SplitTable table, const uint32_t* words, uint32_t (&codes)[8]) {
#ifdef __CUDA_ARCH__
  // This is 0. But ptxas would load a constant into a register anew for every permute.
  table.low |= threadIdx.z;
  table.high |= threadIdx.z;
#endif
  YOKE_UNROLL
  for (int i = 0; i < 8; ++i) {
    const uint32_t nibbles = words[i / 2] >> i % 2 * 16;
    codes[i] = PermuteBytes(table.low, nibbles) ^ PermuteBytes(table.high, nibbles ^ 0x8888U);
  }
}

// Puts in order the nibbles of 16 bytes. In each run of `kRunWords` words, the low nibbles are the
// first half of the run's codes and the high nibbles the second.
template <int kRunWords = 4>
YOKE_PORTABLE GroupBits<4> ReadNibblesInOrder(const uint8_t* bytes) {
  GroupBits<4> bits = {};
  for (int i = 0; i < 8; ++i) {
    const int word = i / (2 * kRunWords) * kRunWords + i % kRunWords;
    uint32_t four = ReadWord(bytes + word * 4) >> i / kRunWords % 2 * 4 & 0x0F0F0F0FU;
    four = (four | four >> 4) & 0x00FF00FFU;
    bits.words[i / 2] |= ((four | four >> 8) & 0xFFFFU) << i % 2 * 16;
  }
  return bits;
}

// Block: d, 16 bytes of nibbles. Weight = d * kIq4Values[nibble].
struct IQ4_NL {
  static constexpr WeightType kType = WeightType::kIQ4_NL;
  static constexpr TileForm kForm = {.is_signed = true};
  using Group = GroupBits<4>;
  using Head = HeadBits<2>;

  // Exchanges the top two bits of each nibble, which pairs the table's entries by sign.
  static constexpr uint32_t PairBySign(uint32_t nibbles) {
    return (nibbles & 0x33333333U) | (nibbles >> 1 & 0x44444444U) | (nibbles << 1 & 0x88888888U);
  }

  static constexpr SplitTable Table() {
    std::array<int8_t, 16> values = {};
    for (uint32_t i = 0; i < 16; ++i) values[PairBySign(i)] = kIq4Values[i];
    return SplitTable(values);
  }

  static YOKE_PORTABLE Group ReadNibbles(const uint8_t* bytes) {
    Group bits = ReadNibblesInOrder(bytes);
    for (uint32_t& word : bits.words) word = PairBySign(word);
    return bits;
  }

  static YOKE_PORTABLE Tile UnpackWithScale(const Group& bits, float scale) {
    constexpr SplitTable kTable = Table();
    Tile tile;
    LookUpNibbles(kTable, bits.words, tile.codes);
    SetScale(tile, scale);
    return tile;
  }

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int /*group*/) {
    return ReadNibbles(block + 2);
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* block) { return {{ReadWord<2>(block)}}; }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int /*group*/) {
    return UnpackWithScale(bits, HalfToFloat(head.words[0]));
  }
};

// Block: d, the top two bits of 8 scales, their low nibbles, then 16 bytes of nibbles a group.
// Weight = d * (scale - 32) * kIq4Values[nibble].
struct IQ4_XS {
  static constexpr WeightType kType = WeightType::kIQ4_XS;
  static constexpr TileForm kForm = {.is_signed = true};
  using Group = GroupBits<4>;
  using Head = HeadBits<8>;  // d, then the 6-bit scales in order.

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    return IQ4_NL::ReadNibbles(block + 8 + 16 * group);
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* block) {
    uint64_t head = ReadWord<2>(block);
    for (int i = 0; i < 8; ++i) {
      const uint64_t scale =
          (ReadWord(block + 4) >> 4 * i & 15) | (ReadWord<2>(block + 2) >> 2 * i & 3) << 4;
      head |= scale << (16 + 6 * i);
    }
    return {{static_cast<uint32_t>(head), static_cast<uint32_t>(head >> 32)}};
  }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int group) {
    const auto scale =
        static_cast<float>(BitField(head.words[0], head.words[1], 16 + 6 * group, 6));
    return IQ4_NL::UnpackWithScale(bits, HalfToFloat(head.words[0]) * (scale - 32));
  }
};

// Block: an exponent e, 16 bytes of E2M1 nibbles. Weight = 2^(e - 127) * value.
struct MXFP4 {
  static constexpr WeightType kType = WeightType::kMXFP4;
  static constexpr TileForm kForm = {.has_offset = true};
  using Group = GroupBits<4>;
  using Head = HeadBits<1>;

  // 2^(e - 128), since the table's values are doubled.
  static YOKE_PORTABLE float Scale(uint32_t e) {
    return std::bit_cast<float>(e < 2 ? 0x00200000U << e : (e - 1) << 23);
  }

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int /*group*/) {
    return ReadNibblesInOrder(block + 1);
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* block) { return {{block[0]}}; }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int /*group*/) {
    constexpr SplitTable kTable(kFp4Codes);
    Tile tile;
    LookUpNibbles(kTable, bits.words, tile.codes);
    const float scale = Scale(head.words[0] & 0xFF);
    SetScale(tile, scale, -kFp4Zero * scale);
    return tile;
  }
};

// Block: an unsigned E4M3 scale for each 16 weights, then 8 bytes of E2M1 nibbles for each.
// Weight = scale * value. The matrix usually has a scale of its own as well.
struct NVFP4 {
  static constexpr WeightType kType = WeightType::kNVFP4;
  static constexpr TileForm kForm = {.has_offset = true, .split_scale = true};
  using Group = GroupBits<4, 2>;  // The side bytes are the two scales.
  using Head = HeadBits<0>;

  // As in ggml, this code means zero, and the sign bit of any other means nothing.
  static constexpr uint32_t kNanScale = 0x7F;

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    Group bits = {};
    memcpy(bits.words, ReadNibblesInOrder<2>(block + 4 + 16 * group).words, sizeof(bits.words));
    for (int half = 0; half < 2; ++half) {
      const uint32_t scale = block[2 * group + half];
      bits.side |= (scale == kNanScale ? 0 : scale & 0x7F) << 8 * half;
    }
    return bits;
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* /*block*/) { return {}; }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& /*head*/, int /*group*/) {
    constexpr SplitTable kTable(kFp4Codes);
    Tile tile;
    LookUpNibbles(kTable, bits.words, tile.codes);
    // An E4M3 code's bits make a float16 that is 256 times smaller, and the table is doubled.
    const uint32_t halves = PermuteBytes(bits.side, 0x4140) << 7;
    YOKE_UNROLL
    for (int half = 0; half < 2; ++half) {
      tile.scale[half] = HalfToFloat(halves >> 16 * half) * 128;
      tile.offset[half] = -kFp4Zero * tile.scale[half];
    }
    return tile;
  }
};

}  // namespace yoke::formats
// NOLINTEND(*-implicit-widening-*)

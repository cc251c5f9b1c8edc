// The formats that look up 4 or 8 weights at a time in a codebook. Blocks have 256 weights.
//
// IQ2 and IQ3 look up magnitudes, and store signs apart. Here a group's signs form one word, in
// which bit 8j + 4h + n belongs to weight 8n + 4h + j. Formats that imply the last sign of each
// eight, by even parity, thus leave the word's top nibble free.
#pragma once

#include "kernels/formats/codebooks.h"
#include "kernels/formats/tile.h"

namespace yoke::formats {  // NOLINTBEGIN(*-implicit-widening-*): offsets within a block are tiny.

// The sign word's bits for weights 8n to 8n + 7, whose signs are the low bits of `signs`.
YOKE_PORTABLE uint32_t PlaceSigns(uint32_t signs, int n) {
  return (SpreadBits(signs) | SpreadBits(signs >> 4) << 4) << n;
}

// Arranges a word of four times 7 signs, and keeps its top nibble.
YOKE_PORTABLE uint32_t ReadSevenSigns(const uint8_t* bytes) {
  const uint32_t word = ReadWord(bytes);
  uint32_t signs = word & 0xF0000000U;
  for (int n = 0; n < 4; ++n) signs |= PlaceSigns(word >> 7 * n & 127, n);
  return signs;
}

YOKE_PORTABLE uint32_t ReadEightSigns(const uint8_t* bytes) {
  uint32_t signs = 0;
  for (int n = 0; n < 4; ++n) signs |= PlaceSigns(bytes[n], n);
  return signs;
}

// Replaces the top nibble with the implied signs.
YOKE_PORTABLE uint32_t CompleteSigns(uint32_t word) {
  const uint32_t signs = word & 0x0FFFFFFFU;
  uint32_t parity = signs ^ signs << 16;
  parity ^= parity << 8;
  parity ^= parity << 4;
  return signs | (parity & 0xF0000000U);
}

// No magnitude is zero, so negating a byte always borrows one from the next.
YOKE_PORTABLE void ApplySigns(uint32_t signs, uint32_t (&codes)[8]) {
  YOKE_UNROLL
  for (int i = 0; i < 8; ++i) {
    const uint32_t negative = PermuteBytes(signs << (7 - i / 2 - i % 2 * 4), 0xBA98);
    codes[i] = (codes[i] & ~negative) | ((0x01010100U - codes[i]) & negative);
  }
}

// A GPU's copy of a codebook may have an overload of its own.
YOKE_PORTABLE uint32_t LookUpByte(const uint32_t* codebook, uint32_t word, int byte) {
  return codebook[word >> 8 * byte & 0xFF];
}

YOKE_PORTABLE void SetEightCodes(Tile& tile, int n, uint64_t entry) {
  tile.codes[2 * n] = static_cast<uint32_t>(entry);
  tile.codes[2 * n + 1] = static_cast<uint32_t>(entry >> 32);
}

// All these formats scale by d * unit * (2 * level + 1).
YOKE_PORTABLE float OddScale(uint32_t d, float unit, uint32_t level) {
  return HalfToFloat(d) * (static_cast<float>(level) * (2 * unit) + unit);
}

// The scales of IQ2_XS and IQ2_S: a nibble for each half.
YOKE_PORTABLE void SetHalfScales(Tile& tile, uint32_t d, uint32_t nibbles) {
  YOKE_UNROLL
  for (int half = 0; half < 2; ++half) {
    tile.scale[half] = OddScale(d, 0.125F, nibbles >> 4 * half & 15);
    tile.offset[half] = 0;
  }
}

// For the formats whose head is the d that starts the block.
struct LeadingScale {
  using Head = HeadBits<2>;
  static YOKE_PORTABLE Head ReadHead(const uint8_t* block) { return {{ReadWord<2>(block)}}; }
};

// Block: d, then for each group 4 indices and a word of 4 * 7 signs under a 4-bit scale.
struct IQ2_XXS : LeadingScale {
  static constexpr WeightType kType = WeightType::kIQ2_XXS;
  static constexpr TileForm kForm = {.is_signed = true};
  using Group = GroupBits<2>;

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    return {{ReadWord(block + 2 + 8 * group), ReadSevenSigns(block + 6 + 8 * group)}};
  }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int /*group*/) {
    Tile tile;
    YOKE_UNROLL
    for (int n = 0; n < 4; ++n) {
      SetEightCodes(tile, n, YOKE_CODEBOOK(kIq2Xxs)[bits.words[0] >> 8 * n & 0xFF]);
    }
    ApplySigns(CompleteSigns(bits.words[1]), tile.codes);
    SetScale(tile, OddScale(head.words[0], 0.125F, bits.words[1] >> 28));
    return tile;
  }
};

// Block: d, 32 times a 9-bit index under 7 signs, 16 4-bit scales.
struct IQ2_XS : LeadingScale {
  static constexpr WeightType kType = WeightType::kIQ2_XS;
  static constexpr TileForm kForm = {.is_signed = true, .split_scale = true};
  using Group = GroupBits<2, 1>;  // 28 signs, then the indices; the scales.

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    uint64_t bits = 0;
    for (int n = 0; n < 4; ++n) {
      const uint32_t entry = ReadWord<2>(block + 2 + 8 * group + 2 * n);
      bits |= PlaceSigns(entry >> 9, n) | uint64_t{entry & 511} << (28 + 9 * n);
    }
    return {{static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32)}, block[66 + group]};
  }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int /*group*/) {
    Tile tile;
    YOKE_UNROLL
    for (int n = 0; n < 4; ++n) {
      const uint32_t index = BitField(bits.words[0], bits.words[1], 28 + 9 * n, 9);
      SetEightCodes(tile, n, YOKE_CODEBOOK(kIq2Xs)[index]);
    }
    ApplySigns(CompleteSigns(bits.words[0]), tile.codes);
    SetHalfScales(tile, head.words[0], bits.side);
    return tile;
  }
};

// Block: d, the low bytes of 32 indices, 32 bytes of signs, the indices' top two bits, 16 4-bit
// scales.
struct IQ2_S : LeadingScale {
  static constexpr WeightType kType = WeightType::kIQ2_S;
  static constexpr TileForm kForm = {.is_signed = true, .split_scale = true};
  using Group = GroupBits<2, 2>;  // Signs, then 10-bit indices that run into the side; the scales.

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    uint64_t rest = uint64_t{block[74 + group]} << 40;
    for (int n = 0; n < 4; ++n) {
      const uint64_t index = block[2 + 4 * group + n] | (block[66 + group] >> 2 * n & 3U) << 8;
      rest |= index << 10 * n;
    }
    return {{ReadEightSigns(block + 34 + 4 * group), static_cast<uint32_t>(rest)},
            static_cast<uint32_t>(rest >> 32)};
  }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int /*group*/) {
    Tile tile;
    YOKE_UNROLL
    for (int n = 0; n < 4; ++n) {
      SetEightCodes(tile, n, YOKE_CODEBOOK(kIq2S)[BitField(bits.words[1], bits.side, 10 * n, 10)]);
    }
    ApplySigns(bits.words[0], tile.codes);
    SetHalfScales(tile, head.words[0], bits.side >> 8);
    return tile;
  }
};

// Block: d, 64 indices, then for each group a word of 4 * 7 signs under a 4-bit scale.
struct IQ3_XXS : LeadingScale {
  static constexpr WeightType kType = WeightType::kIQ3_XXS;
  static constexpr TileForm kForm = {.is_signed = true};
  using Group = GroupBits<3>;

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    return {{ReadWord(block + 2 + 8 * group), ReadWord(block + 6 + 8 * group),
             ReadSevenSigns(block + 66 + 4 * group)}};
  }

  static constexpr int kCodebookSize = kIq3Xxs.size();
  static YOKE_PORTABLE const uint32_t* Codebook() { return &YOKE_CODEBOOK(kIq3Xxs)[0]; }

  template <typename Entries = const uint32_t*>
  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int /*group*/,
                                   Entries codebook = Codebook()) {
    Tile tile;
    YOKE_UNROLL
    for (int i = 0; i < 8; ++i) tile.codes[i] = LookUpByte(codebook, bits.words[i / 4], i % 4);
    ApplySigns(CompleteSigns(bits.words[2]), tile.codes);
    SetScale(tile, OddScale(head.words[0], 0.25F, bits.words[2] >> 28));
    return tile;
  }
};

// Block: d, the low bytes of 64 indices, their ninth bits, 32 bytes of signs, 8 4-bit scales.
struct IQ3_S {
  static constexpr WeightType kType = WeightType::kIQ3_S;
  static constexpr TileForm kForm = {.is_signed = true};
  using Group = GroupBits<3, 1>;  // Signs, then 9-bit indices that run into the side.
  using Head = HeadBits<6>;       // The scales; d.

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    uint64_t indices = 0;
    uint64_t index = 0;
    for (int i = 0; i < 8; ++i) {
      index = block[2 + 8 * group + i] | (block[66 + group] >> i & 1U) << 8;
      indices |= index << 9 * i;
    }
    return {{ReadEightSigns(block + 74 + 4 * group), static_cast<uint32_t>(indices),
             static_cast<uint32_t>(indices >> 32)},
            static_cast<uint32_t>(index >> 1)};
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* block) {
    return {{ReadWord(block + 106), ReadWord<2>(block)}};
  }

  static constexpr int kCodebookSize = kIq3S.size();
  static YOKE_PORTABLE const uint32_t* Codebook() { return &YOKE_CODEBOOK(kIq3S)[0]; }

  template <typename Entries = const uint32_t*>
  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int group,
                                   Entries codebook = Codebook()) {
    Tile tile;
    YOKE_UNROLL
    for (int i = 0; i < 7; ++i) {
      tile.codes[i] = codebook[BitField(bits.words[1], bits.words[2], 9 * i, 9)];
    }
    tile.codes[7] = codebook[BitField(bits.words[2], bits.side, 31, 9)];
    ApplySigns(bits.words[0], tile.codes);
    SetScale(tile, OddScale(head.words[1], 1, head.words[0] >> 4 * group & 15));
    return tile;
  }
};

// Block: d, the low bytes of 32 indices, then for each group the indices' top three bits, a 3-bit
// scale and the sign of a shift. Weight = scale * (entry +- 1/8), with entries of -1, 0 and 1,
// which the codebook holds plus one.
struct IQ1_S : LeadingScale {
  static constexpr WeightType kType = WeightType::kIQ1_S;
  static constexpr TileForm kForm = {.has_offset = true};
  using Group = GroupBits<1, 2>;  // 11-bit indices that run into the side; the top nibble as filed.

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    const uint32_t tops = ReadWord<2>(block + 34 + 2 * group);
    uint64_t bits = uint64_t{tops >> 12} << 44;
    for (int n = 0; n < 4; ++n) {
      bits |= uint64_t{block[2 + 4 * group + n] | (tops >> 3 * n & 7) << 8} << 11 * n;
    }
    return {{static_cast<uint32_t>(bits)}, static_cast<uint32_t>(bits >> 32)};
  }

  static YOKE_PORTABLE uint64_t Entry(const Group& bits, int n) {
    return YOKE_CODEBOOK(kIq1)[BitField(bits.words[0], bits.side, 11 * n, 11)];
  }

  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int /*group*/) {
    Tile tile;
    YOKE_UNROLL
    for (int n = 0; n < 4; ++n) SetEightCodes(tile, n, Entry(bits, n));
    const float scale = OddScale(head.words[0], 1, bits.side >> 12 & 7);
    SetScale(tile, scale, scale * ((bits.side & 0x8000U) != 0 ? -1.125F : -0.875F));
    return tile;
  }
};

// Block: the low bytes of 32 indices, a nibble for each with its top three bits and the sign of
// its shift, then four times four 3-bit scales under a nibble of d. Weights are as in IQ1_S.
struct IQ1_M {
  static constexpr WeightType kType = WeightType::kIQ1_M;
  static constexpr TileForm kForm = {.has_offset = true, .split_scale = true};
  using Group = GroupBits<1, 2>;  // Indices as in IQ1_S; a bit for each that is shifted up.
  using Head = HeadBits<8>;       // d, then the scales in order.

  static YOKE_PORTABLE Group ReadGroup(const uint8_t* block, int group) {
    uint64_t bits = 0;
    for (int n = 0; n < 4; ++n) {
      const uint32_t nibble = ReadWord<2>(block + 32 + 2 * group) >> 4 * n;
      bits |= uint64_t{block[4 * group + n] | (nibble & 7) << 8} << 11 * n;
      bits |= uint64_t{~nibble >> 3 & 1} << (44 + n);
    }
    return {{static_cast<uint32_t>(bits)}, static_cast<uint32_t>(bits >> 32)};
  }

  static YOKE_PORTABLE Head ReadHead(const uint8_t* block) {
    uint64_t head = 0;
    for (int i = 0; i < 4; ++i) {
      const uint64_t word = ReadWord<2>(block + 48 + 2 * i);
      head |= word >> 12 << 4 * i | (word & 0xFFF) << (16 + 12 * i);
    }
    return {{static_cast<uint32_t>(head), static_cast<uint32_t>(head >> 32)}};
  }

  // A shift covers only eight weights, so it goes into the codes, which count eighths from -9/8.
  static YOKE_PORTABLE Tile Unpack(const Group& bits, const Head& head, int group) {
    Tile tile;
    YOKE_UNROLL
    for (int n = 0; n < 4; ++n) {
      SetEightCodes(tile, n, IQ1_S::Entry(bits, n));
      const uint32_t shift = (bits.side >> (12 + n) & 1) * 0x02020202U;
      tile.codes[2 * n] = tile.codes[2 * n] * 8 + shift;
      tile.codes[2 * n + 1] = tile.codes[2 * n + 1] * 8 + shift;
    }
    const uint32_t levels = BitField(head.words[0], head.words[1], 16 + 6 * group, 6);
    YOKE_UNROLL
    for (int half = 0; half < 2; ++half) {
      tile.scale[half] = OddScale(head.words[0], 0.125F, levels >> 3 * half & 7);
      tile.offset[half] = -9 * tile.scale[half];
    }
    return tile;
  }
};

}  // namespace yoke::formats
// NOLINTEND(*-implicit-widening-*)

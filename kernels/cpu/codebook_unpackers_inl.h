// Vector unpackers for the formats of kernels/formats/codebook_quants.h, in the manner of
// unpackers_inl.h. Entries are looked up with scalar loads or with permutes, since gathers are slow
// on many processors. Signs and scales are then worked out for all lanes at once.
#pragma once

#include "kernels/cpu/unpackers_inl.h"

namespace yoke::cpu::YOKE_TARGET {
namespace {

// These broadcast and blend, which unlike inserting leaves the shuffle units free.
HWY_INLINE __m256i Join(const uint64_t (&entries)[4]) {
  __m256i all[4];
  YOKE_CPU_UNROLL
  for (int i = 0; i < 4; ++i) all[i] = _mm256_set1_epi64x(static_cast<int64_t>(entries[i]));
  return _mm256_blend_epi32(_mm256_blend_epi32(all[0], all[1], 0x0C),
                            _mm256_blend_epi32(all[2], all[3], 0xC0), 0xF0);
}

// Each lane has four of the 64 `indices`. This gives it the word of `table` that its i-th selects.
template <size_t kWords>
HWY_INLINE Words PickByIndex(const std::array<uint32_t, kWords>& table, const uint8_t* indices,
                             int i, int part) {
#ifdef YOKE_PICKS_WORDS
  return PickWords<kWords>(table.data(), LoadLaneWords(indices, 16, part) >> 8 * i);
#else
  static_assert(kWords == 256);
  __m256i all[8];
  YOKE_CPU_UNROLL
  for (int lane = 0; lane < 8; ++lane) {
    const uint8_t index = indices[32 * part + lane % 4 * 8 + lane / 4 * 4 + i];
    all[lane] = _mm256_set1_epi32(static_cast<int>(table[index]));
  }
  const __m256i low = _mm256_blend_epi32(_mm256_blend_epi32(all[0], all[1], 0x02),
                                         _mm256_blend_epi32(all[2], all[3], 0x08), 0x0C);
  const __m256i high = _mm256_blend_epi32(_mm256_blend_epi32(all[4], all[5], 0x20),
                                          _mm256_blend_epi32(all[6], all[7], 0x80), 0xC0);
  return AsWords(_mm256_blend_epi32(low, high, 0xF0));
#endif
}

// Likewise an entry, from the table of half the size. Bit 2 of `tops` is the index's highest.
template <size_t kEntries>
HWY_INLINE Words PickByRanks(const Codebook<kEntries>& book, const uint8_t* indices, Words tops,
                             int i, int part) {
  const Words ranks = PickByIndex(book.ranks, indices, i, part) >> (tops & 4);
  return LookUp(Load16(book.bytes_by_rank.data(), 0, part), ranks & 0x07070707U);
}

template <class Format>
HWY_INLINE Weights LookUpEntries(const uint8_t* block, int part) {
  Weights w = {};
  YOKE_CPU_UNROLL
  for (int i = 0; i < 4; ++i) w.codes[i] = LoadEntries<Format>(block, i, part);
  Transpose(w.codes);
  return w;
}

// Negates by the low 16 bits of each lane, and adds kMiddle.
template <int8_t kMiddle = 0>
HWY_INLINE void ApplySigns(Words signs, Words (&codes)[4]) {
  YOKE_CPU_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Words bytes = LookUp(signs, ((Lanes(0) & 3) * 4 + i / 2) * 0x01010101U);
    const Words with_signs = NegateWhere(codes[i], bytes, Words{} + (0x08040201U << i % 2 * 4));
    codes[i] = reinterpret_cast<Words>(reinterpret_cast<Bytes>(with_signs) + kMiddle);
  }
}

// Completes each of the two low bytes, which hold 7 signs, to even parity.
HWY_INLINE Words CompleteSigns(Words signs) {
  Words parity = signs ^ signs << 4;
  parity ^= parity << 2;
  parity ^= parity << 1;
  return signs | (parity & 0x8080);
}

// The lane's signs, from its group's word of four times seven.
HWY_INLINE Words SevenSigns(Words words, int part) {
  const Words own = words >> GroupHalf(part) * 14;
  return CompleteSigns((own & 0x7F) | (own << 1 & 0x7F00));
}

// The lane's signs, from a word for each group.
HWY_INLINE Words EightSigns(const uint8_t* bytes, int part) {
  return Load16(bytes, 16, part) >> GroupHalf(part) * 16;
}

HWY_INLINE Floats OddScales(const uint8_t* d, float unit, Words levels) {
  return ToFloats(levels * 2 + 1) * (BroadcastHalf(d) * unit);
}

// A nibble for each lane, from the last 8 of a block's `bytes`.
HWY_INLINE Words LastNibbles(const uint8_t* block, ptrdiff_t bytes, int part) {
  return PickByte(Load16(block + bytes - 16, 0, part), Group(part) + 8) >> GroupHalf(part) * 4 & 15;
}

struct IQ2_XXSUnpacker : Unpacker<WeightType::kIQ2_XXS, Codes::kSigned> {
  static HWY_INLINE __m256i Entries(const uint8_t* block, ptrdiff_t group) {
    uint64_t entries[4];
    YOKE_CPU_UNROLL
    for (int n = 0; n < 4; ++n) entries[n] = formats::kIq2Xxs[block[2 + 8 * group + n]];
    return Join(entries);
  }

  static HWY_INLINE Weights Unpack(const uint8_t* block, int part) {
    Weights w = LookUpEntries<IQ2_XXSUnpacker>(block, part);
    Words indices, rest;
    LoadWordPairs(block + 2, 16, part, indices, rest);
    ApplySigns(SevenSigns(rest, part), w.codes);
    w.scales = OddScales(block, 0.125F, rest >> 28);
    return w;
  }
};

struct IQ2_XSUnpacker : Unpacker<WeightType::kIQ2_XS, Codes::kSigned> {
  static HWY_INLINE __m256i Entries(const uint8_t* block, ptrdiff_t group) {
    uint64_t entries[4];
    YOKE_CPU_UNROLL
    for (ptrdiff_t n = 0; n < 4; ++n) {
      entries[n] = formats::kIq2Xs[formats::ReadWord<2>(block + 2 + 8 * group + 2 * n) & 511];
    }
    return Join(entries);
  }

  static HWY_INLINE Weights Unpack(const uint8_t* block, int part) {
    Weights w = LookUpEntries<IQ2_XSUnpacker>(block, part);
    const Words own = LoadLaneWords(block + 2, 16, part);
    ApplySigns(CompleteSigns((own >> 9 & 0x7F) | (own >> 17 & 0x7F00)), w.codes);
    w.scales = OddScales(block, 0.125F, LastNibbles(block, kBlock, part));
    return w;
  }
};

struct IQ2_SUnpacker : Unpacker<WeightType::kIQ2_S, Codes::kSigned> {
  static HWY_INLINE __m256i Entries(const uint8_t* block, ptrdiff_t group) {
    uint64_t entries[4];
    YOKE_CPU_UNROLL
    for (int n = 0; n < 4; ++n) {
      entries[n] =
          formats::kIq2S[block[2 + 4 * group + n] | (block[66 + group] << (8 - 2 * n) & 0x300)];
    }
    return Join(entries);
  }

  static HWY_INLINE Weights Unpack(const uint8_t* block, int part) {
    Weights w = LookUpEntries<IQ2_SUnpacker>(block, part);
    ApplySigns(EightSigns(block + 34, part), w.codes);
    w.scales = OddScales(block, 0.125F, LastNibbles(block, kBlock, part));
    return w;
  }
};

// Its magnitudes are halved and centred on 32, and so fit in six bits.
struct IQ3_XXSUnpacker : Unpacker<WeightType::kIQ3_XXS, Codes::kSixBits> {
  static constexpr Codebook<256> kCodebook{formats::kIq3Xxs, 1};

  static HWY_INLINE Weights Unpack(const uint8_t* block, int part) {
    Weights w;
    YOKE_CPU_UNROLL
    for (int i = 0; i < 4; ++i) {
#ifdef YOKE_PICKS_WORDS
      const Words tops = LoadLaneWords(block + 2, 16, part) >> (8 * i + 5);
      w.codes[i] = PickByRanks(kCodebook, block + 2, tops, i, part);
#else
      w.codes[i] = PickByIndex(kCodebook.words, block + 2, i, part);
#endif
    }
    const Words rest = Load16(block + 66, 16, part);
    ApplySigns<32>(SevenSigns(rest, part), w.codes);
    w.scales = OddScales(block, 0.5F, rest >> 28);
    w.offsets = w.scales * -32.0F;
    return w;
  }
};

struct IQ3_SUnpacker : Unpacker<WeightType::kIQ3_S, Codes::kFiveBits> {
  static constexpr Codebook<512> kCodebook{formats::kIq3S, 0};

  static HWY_INLINE Weights Unpack(const uint8_t* block, int part) {
    const Words tops = PickByte(Load16(block + 66, 0, part), Group(part)) >> GroupHalf(part) * 4;
    Weights w;
    YOKE_CPU_UNROLL
    for (int i = 0; i < 4; ++i) {
      w.codes[i] = PickByRanks(kCodebook, block + 2, ShiftLeftBy(tops, 2 - i), i, part);
    }
    ApplySigns<16>(EightSigns(block + 74, part), w.codes);
    w.scales =
        OddScales(block, 1, (Words{} + formats::ReadWord(block + 106)) >> Group(part) * 4 & 15);
    w.offsets = w.scales * -16.0F;
    return w;
  }
};

struct IQ1_SUnpacker : Unpacker<WeightType::kIQ1_S, Codes::kFiveBits> {
  static HWY_INLINE __m256i Entries(const uint8_t* block, ptrdiff_t group) {
    const uint32_t tops = formats::ReadWord<2>(block + 34 + 2 * group);
    uint64_t entries[4];
    YOKE_CPU_UNROLL
    for (int n = 0; n < 4; ++n) {
      entries[n] = formats::kIq1[block[2 + 4 * group + n] | (tops >> 3 * n & 7) << 8];
    }
    return Join(entries);
  }

  static HWY_INLINE Weights Unpack(const uint8_t* block, int part) {
    Weights w = LookUpEntries<IQ1_SUnpacker>(block, part);
    const Words tops = PickByte(Load16(block + 34, 0, part), Group(part) * 2 + 1);
    w.scales = OddScales(block, 1, tops >> 4 & 7);
    w.offsets = w.scales * (ToFloats(tops >> 7) * -0.25F - 0.875F);
    return w;
  }
};

struct IQ1_MUnpacker : Unpacker<WeightType::kIQ1_M, Codes::kFiveBits> {
  static HWY_INLINE __m256i Entries(const uint8_t* block, ptrdiff_t group) {
    const uint32_t tops = formats::ReadWord<2>(block + 32 + 2 * group);
    uint64_t entries[4];
    YOKE_CPU_UNROLL
    for (int n = 0; n < 4; ++n) {
      entries[n] = formats::kIq1[block[4 * group + n] | (tops >> 4 * n & 7) << 8];
    }
    return Join(entries);
  }

  static HWY_INLINE Weights Unpack(const uint8_t* block, int part) {
    Weights w = LookUpEntries<IQ1_MUnpacker>(block, part);
    const Words n = Sixteen(part);
    const Words tops = LookUp(Load16(block + 32, 0, part), n * 0x01010101U);
    YOKE_CPU_UNROLL
    for (int i = 0; i < 4; ++i)
      w.codes[i] = w.codes[i] << 3 | (~tops >> (i < 2 ? 2 : 6) & 0x02020202U);

    uint32_t d = 0;
    YOKE_CPU_UNROLL
    for (int i = 0; i < 4; ++i) d |= (block[49 + 2 * i] & 0xF0U) >> 4 << 4 * i;
    const Words shorts = LookUp(Load16(block + 40, 0, part), 0x80800908U + (n >> 2) * 0x0202U);
    w.scales = OddScales(reinterpret_cast<const uint8_t*>(&d), 0.125F, shorts >> (n & 3) * 3 & 7);
    w.offsets = w.scales * -9.0F;
    return w;
  }
};

}  // namespace
}  // namespace yoke::cpu::YOKE_TARGET

// Vector unpackers for the formats of kernels/formats/codebook_quants.h, in the manner of
// unpackers_inl.h. Entries are looked up one by one, and signs and scales are then applied to all
// lanes at once. IQ3 differs too much between the instruction sets, so each has a file for it.
#pragma once

#include "kernels/cpu/gemm/codebook_lookup_inl.h"

namespace yoke::cpu::YOKE_TARGET {
namespace {

// The codes of a format whose entries have eight weights. Those of a group start at index
// kStride * group.
template <int kStride = 4, size_t kEntries, class IndexList>
HWY_INLINE Weights LookUpEntries(const std::array<uint64_t, kEntries>& table,
                                 const IndexList& indices, int part) {
  Weights w = {};
  YOKE_CPU_UNROLL
  for (ptrdiff_t i = 0; i < 4; ++i) {
    w.codes[i] = OfPart(JoinEntries(table, indices, kStride * i),
                        JoinEntries(table, indices, kStride * (i + 4)), part);
  }
  Transpose(w.codes);
  return w;
}

// `signs` has a bit for each weight of a span, in order. For each code of a lane's word i, these
// give the byte that has its sign, and the bit within that byte.
HWY_INLINE Words SignBytes(const uint8_t* signs, int i, int part) {
  return LookUp(Load16(signs, 16, part), ((Sixteen(0) & 7) * 2 + i / 2) * 0x01010101U);
}
HWY_INLINE Words SignBits(int i) { return Words{} + (0x08040201U << i % 2 * 4); }

// Turns magnitudes into Codes::kRaised.
HWY_INLINE void ApplySigns(const uint8_t* signs, int part, Words (&codes)[4]) {
  YOKE_CPU_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Words with_signs = NegateWhere(codes[i], SignBytes(signs, i, part), SignBits(i));
    codes[i] = reinterpret_cast<Words>(reinterpret_cast<Bytes>(with_signs) + kRaisedBy);
  }
}

HWY_INLINE Floats OddScales(const uint8_t* d, float unit, Words levels) {
  return ToFloats(levels * 2 + 1) * (BroadcastHalf(d) * unit);
}

HWY_INLINE Floats IQ3_SScales(const uint8_t* block, int part) {
  return OddScales(block, 1, (Words{} + formats::ReadWord(block + 106)) >> Group(part) * 4 & 15);
}

// A nibble for each lane, from the last 8 of a block's `bytes`.
HWY_INLINE Words LastNibbles(const uint8_t* block, ptrdiff_t bytes, int part) {
  return PickByte(Load16(block + bytes - 16, 0, part), Group(part) + 8) >> GroupHalf(part) * 4 & 15;
}

// Words 1, 3, ... 15 of `bytes`.
HWY_INLINE GroupWords LoadOddWords(const uint8_t* bytes) {
  const __m256 words =
      _mm256_shuffle_ps(_mm256_loadu_ps(reinterpret_cast<const float*>(bytes)),
                        _mm256_loadu_ps(reinterpret_cast<const float*>(bytes + 32)), 0xDD);
  return AsGroupWords(_mm256_permute4x64_epi64(_mm256_castps_si256(words), 0xD8));
}

struct IQ2_XXSUnpacker : Unpacker<WeightType::kIQ2_XXS, Codes::kRaised> {
  struct Prepared {
    GroupWords words;  // Each group's second, which has its signs and its scale.
    GroupWords signs;
  };

  static HWY_INLINE void Prepare(const uint8_t* block, Prepared& prepared) {
    prepared.words = LoadOddWords(block + 2);
    prepared.signs = CompleteSigns(SpreadFields<7>(prepared.words));
  }

  static HWY_INLINE Weights Unpack(const uint8_t* block, const Prepared& prepared, int part) {
    Weights w = LookUpEntries<8>(formats::kIq2Xxs, block + 2, part);
    ApplySigns(BytesOf(prepared.signs), part, w.codes);
    const Words words = Load16(BytesOf(prepared.words), 16, part);
    w.scales = OddScales(block, 0.125F, words >> 28);
    return w;
  }
};

struct IQ2_XSUnpacker : Unpacker<WeightType::kIQ2_XS, Codes::kRaised> {
  struct Prepared {
    Indices indices;
    GroupWords signs;
  };

  static HWY_INLINE void Prepare(const uint8_t* block, Prepared& prepared) {
    const __m256i first = Raw256(LoadGroupWords<4>(block + 2));
    const __m256i second = Raw256(LoadGroupWords<4>(block + 34));
    const __m256i even = _mm256_permute2x128_si256(first, second, 0x20);
    const __m256i odd = _mm256_permute2x128_si256(first, second, 0x31);
    prepared.indices.SetShorts(even & _mm256_set1_epi16(511), odd & _mm256_set1_epi16(511));
    prepared.signs = CompleteSigns(
        AsGroupWords(_mm256_packus_epi16(_mm256_srli_epi16(even, 9), _mm256_srli_epi16(odd, 9))));
  }

  static HWY_INLINE Weights Unpack(const uint8_t* block, const Prepared& prepared, int part) {
    Weights w = LookUpEntries(formats::kIq2Xs, prepared.indices, part);
    ApplySigns(BytesOf(prepared.signs), part, w.codes);
    w.scales = OddScales(block, 0.125F, LastNibbles(block, kBlock, part));
    return w;
  }
};

struct IQ2_SUnpacker : Unpacker<WeightType::kIQ2_S, Codes::kRaised> {
  using Prepared = Indices;

  static HWY_INLINE void Prepare(const uint8_t* block, Indices& indices) {
    indices.Set(LoadGroupWords<4>(block + 2), SpreadFields<2>(LoadGroupWords<1>(block + 66)));
  }

  static HWY_INLINE Weights Unpack(const uint8_t* block, const Indices& indices, int part) {
    Weights w = LookUpEntries(formats::kIq2S, indices, part);
    ApplySigns(block + 34, part, w.codes);
    w.scales = OddScales(block, 0.125F, LastNibbles(block, kBlock, part));
    return w;
  }
};

struct IQ1_SUnpacker : Unpacker<WeightType::kIQ1_S, Codes::kFiveBits> {
  using Prepared = Indices;

  static HWY_INLINE void Prepare(const uint8_t* block, Indices& indices) {
    indices.Set(LoadGroupWords<4>(block + 2), SpreadFields<3>(LoadGroupWords<2>(block + 34)));
  }

  static HWY_INLINE Weights Unpack(const uint8_t* block, const Indices& indices, int part) {
    Weights w = LookUpEntries(formats::kIq1, indices, part);
    const Words tops = PickByte(Load16(block + 34, 0, part), Group(part) * 2 + 1);
    w.scales = OddScales(block, 1, tops >> 4 & 7);
    w.offsets = w.scales * (ToFloats(tops >> 7) * -0.25F - 0.875F);
    return w;
  }
};

struct IQ1_MUnpacker : Unpacker<WeightType::kIQ1_M, Codes::kFiveBits> {
  using Prepared = Indices;

  static HWY_INLINE void Prepare(const uint8_t* block, Indices& indices) {
    const GroupWords nibbles = SpreadFields<4>(LoadGroupWords<2>(block + 32));
    indices.Set(LoadGroupWords<4>(block), nibbles & 0x07070707U);
  }

  static HWY_INLINE Weights Unpack(const uint8_t* block, const Indices& indices, int part) {
    Weights w = LookUpEntries(formats::kIq1, indices, part);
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

// The AVX-512 unpackers of IQ3_XXS and IQ3_S. Their codebooks have only eight magnitudes, so an
// entry fits in 16 bits, and a few permutes look up 32 entries at once.
#pragma once

#include "kernels/cpu/gemm/codebook_unpackers_inl.h"

namespace yoke::cpu::avx512 {
namespace {

// Replaces each magnitude with its rank among the eight.
template <size_t kEntries>
struct RankedCodebook {
  // A code is `middle` plus or minus a byte of `entries` that is divided by 2^shift.
  constexpr RankedCodebook(const std::array<uint32_t, kEntries>& entries, int shift, int middle) {
    uint64_t present = 0;
    for (const uint32_t entry : entries) {
      for (int at = 0; at < 32; at += 8) present |= uint64_t{1} << (entry >> at & 63);
    }
    for (size_t i = 0; i < kEntries; ++i) {
      for (int j = 0; j < 4; ++j) {
        const int magnitude = static_cast<int>(entries[i] >> 8 * j & 63);
        const int rank = std::popcount(present & ((uint64_t{1} << magnitude) - 1));
        ranks[i] |= rank << (j % 2 * 8 + j / 2 * 4);
        positive[rank] = middle + (magnitude >> shift);
        negative[rank] = middle - (magnitude >> shift);
      }
    }
  }

  // The ranks of an entry's first two magnitudes are in the low nibbles, the others in the high.
  alignas(64) std::array<uint16_t, kEntries> ranks = {};
  // The codes by rank.
  std::array<uint8_t, 16> positive = {};
  std::array<uint8_t, 16> negative = {};
};

// The 16-bit values of `table` that the low bits of the 16-bit `indices` select.
template <int kSize>
HWY_INLINE __m512i PickShorts(const uint16_t* table, __m512i indices) {
  if constexpr (kSize == 64) {
    return _mm512_permutex2var_epi16(_mm512_load_si512(table), indices,
                                     _mm512_load_si512(table + 32));
  } else {
    constexpr int kHalf = kSize / 2;
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(kHalf)),
                                   PickShorts<kHalf>(table, indices),
                                   PickShorts<kHalf>(table + kHalf, indices));
  }
}

// Each lane has the low bytes of its four indices in `low`, and their high bytes in `high`.
template <size_t kEntries>
HWY_INLINE void LookUpSigned(const RankedCodebook<kEntries>& book, Words low, Words high,
                             const uint8_t* signs, Words (&codes)[4]) {
  // This transposes each 4 x 4 bytes, so that widening leaves entry i of every lane in codes[i].
  const Words by_entry = 0x0C080400U + (Lanes(0) & 3) * 0x01010101U;
  const __m512i lows = Raw(LookUp(low, by_entry));
  const __m512i highs = kEntries > 256 ? Raw(LookUp(high, by_entry)) : _mm512_setzero_si512();
  YOKE_CPU_UNROLL
  for (ptrdiff_t pair = 0; pair < 2; ++pair) {
    const __m512i first =
        PickShorts<kEntries>(book.ranks.data(), pair == 0 ? _mm512_unpacklo_epi8(lows, highs)
                                                          : _mm512_unpackhi_epi8(lows, highs));
    const __m512i second = _mm512_srli_epi16(first, 4);
    codes[2 * pair] = AsWords(_mm512_unpacklo_epi16(first, second));
    codes[2 * pair + 1] = AsWords(_mm512_unpackhi_epi16(first, second));
  }
  YOKE_CPU_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Words ranks = codes[i] & 0x07070707U;
    const __mmask64 is_negative =
        _mm512_test_epi8_mask(Raw(SignBytes(signs, i, 0)), Raw(SignBits(i)));
    codes[i] = AsWords(
        _mm512_mask_shuffle_epi8(Raw(LookUp(Load16(book.positive.data(), 0, 0), ranks)),
                                 is_negative, Raw(Load16(book.negative.data(), 0, 0)), Raw(ranks)));
  }
}

// Gives each lane its four of a span's 64 bytes.
HWY_INLINE Words LoadLaneBytes(const uint8_t* bytes) {
  return AsWords(_mm512_permutexvar_epi32(Raw(Sixteen(0)), _mm512_loadu_si512(bytes)));
}

// Its magnitudes are halved and centred on 32, and so fit in six bits.
struct IQ3_XXSUnpacker : Unpacker<WeightType::kIQ3_XXS, Codes::kSixBits> {
  static constexpr RankedCodebook<256> kCodebook{formats::kIq3Xxs, 1, 32};

  using Prepared = GroupWords;

  static HWY_INLINE void Prepare(const uint8_t* block, GroupWords& signs) {
    signs = CompleteSigns(SpreadFields<7>(LoadGroupWords<4>(block + 66)));
  }

  static HWY_INLINE Weights Unpack(const uint8_t* block, const GroupWords& signs, int part) {
    Weights w;
    LookUpSigned(kCodebook, LoadLaneBytes(block + 2), Words{}, BytesOf(signs), w.codes);
    w.scales = OddScales(block, 0.5F, Load16(block + 66, 16, part) >> 28);
    w.offsets = w.scales * -32.0F;
    return w;
  }
};

struct IQ3_SUnpacker : Unpacker<WeightType::kIQ3_S, Codes::kFiveBits> {
  static constexpr RankedCodebook<512> kCodebook{formats::kIq3S, 0, 16};

  static HWY_INLINE Weights Unpack(const uint8_t* block, int part) {
    const Words tops = LookUp(Load16(block + 66, 0, part), Group(part) * 0x01010101U);
    const Words bits = tops & (Words{} + 0x08040201U) << GroupHalf(part) * 4;
    const Words high = AsWords(_mm512_min_epu8(Raw(bits), _mm512_set1_epi8(1)));
    Weights w;
    LookUpSigned(kCodebook, LoadLaneBytes(block + 2), high, block + 74, w.codes);
    w.scales = IQ3_SScales(block, part);
    w.offsets = w.scales * -16.0F;
    return w;
  }
};

}  // namespace
}  // namespace yoke::cpu::avx512

// Codebook lookups by scalar loads, since gathers are slow on many processors. A lookup costs two
// loads and a blend, so everything else is kept off the scalar path: vector code assembles the
// indices of a whole span beforehand, and stores them.
#pragma once

#include "kernels/cpu/gemm/unpackers_inl.h"

namespace yoke::cpu::YOKE_TARGET {
namespace {

// A word for each group of a span, whatever the width of the target's vectors.
using GroupWords = uint32_t __attribute__((vector_size(32)));

HWY_INLINE __m256i Raw256(GroupWords words) { return reinterpret_cast<__m256i>(words); }
HWY_INLINE GroupWords AsGroupWords(__m256i raw) { return reinterpret_cast<GroupWords>(raw); }
HWY_INLINE const uint8_t* BytesOf(const GroupWords& words) {
  return reinterpret_cast<const uint8_t*>(&words);
}

// Widens eight values of kBytes each.
template <int kBytes>
HWY_INLINE GroupWords LoadGroupWords(const uint8_t* bytes) {
  const auto* from = reinterpret_cast<const __m128i*>(bytes);
  if (kBytes == 1) return AsGroupWords(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)));
  if (kBytes == 2) return AsGroupWords(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)));
  return AsGroupWords(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes)));
}

// Moves the four lowest fields of kBits in each word into a byte each.
template <int kBits>
HWY_INLINE GroupWords SpreadFields(GroupWords words) {
  constexpr uint32_t kMask = ((1U << kBits) - 1) * 0x00010001U;
  const auto pairs =
      AsGroupWords(_mm256_blend_epi16(Raw256(words), Raw256(words << (16 - 2 * kBits)), 0xAA));
  return (pairs & kMask) | (pairs << (8 - kBits) & kMask << 8);
}

// Each byte of `sevens` has seven signs. This adds the eighth, which makes their parity even.
HWY_INLINE GroupWords CompleteSigns(GroupWords sevens) {
  // In each half, byte i has the parity of i in its highest bit.
  constexpr GroupWords kParities = {0x00808000, 0x80000080, 0x80000080, 0x00808000,
                                    0x00808000, 0x80000080, 0x80000080, 0x00808000};
  const GroupWords folded = (sevens ^ sevens >> 4) & 0x0F0F0F0FU;
  return sevens | AsGroupWords(_mm256_shuffle_epi8(Raw256(kParities), Raw256(folded)));
}

// 32 indices of up to 16 bits.
class Indices {
 public:
  // Index i is byte i of `low` under byte i of `high`.
  HWY_INLINE void Set(GroupWords low, GroupWords high) {
    SetShorts(_mm256_unpacklo_epi8(Raw256(low), Raw256(high)),
              _mm256_unpackhi_epi8(Raw256(low), Raw256(high)));
  }

  // `first` has indices 0 to 7 and 16 to 23, and `second` has the others.
  HWY_INLINE void SetShorts(__m256i first, __m256i second) {
    _mm256_store_si256(reinterpret_cast<__m256i*>(shorts_), first);
    _mm256_store_si256(reinterpret_cast<__m256i*>(shorts_ + 16), second);
  }

  HWY_INLINE size_t operator[](ptrdiff_t i) const {
    return shorts_[i / 8 % 2 * 16 + i / 16 * 8 + i % 8];
  }

 private:
  alignas(32) uint16_t shorts_[32];
};

// The four entries from `first` on. Broadcasts and blends, unlike inserts, need no shuffle unit.
template <size_t kEntries, class IndexList>
HWY_INLINE __m256i JoinEntries(const std::array<uint64_t, kEntries>& table,
                               const IndexList& indices, ptrdiff_t first) {
  __m256i all[4];
  YOKE_CPU_UNROLL
  for (int i = 0; i < 4; ++i) {
    all[i] = _mm256_set1_epi64x(static_cast<int64_t>(table[indices[first + i]]));
  }
  return _mm256_blend_epi32(_mm256_blend_epi32(all[0], all[1], 0x0C),
                            _mm256_blend_epi32(all[2], all[3], 0xC0), 0xF0);
}

}  // namespace
}  // namespace yoke::cpu::YOKE_TARGET

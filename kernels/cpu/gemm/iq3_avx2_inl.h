// The AVX2 unpackers of IQ3_XXS and IQ3_S. Their entries have only four weights, so the 128 loads
// of a span's lookups set the speed. Byte shuffles over a table of this size are slower still.
#pragma once

#include "kernels/cpu/gemm/codebook_unpackers_inl.h"

namespace yoke::cpu::avx2 {
namespace {

// Gives each lane the i-th of its four entries, among the 32 that `indices` has for a half span.
template <size_t kEntries>
HWY_INLINE Words LookUpLanes(const std::array<uint32_t, kEntries>& table, const Indices& indices,
                             int i) {
  __m256i all[8];
  YOKE_CPU_UNROLL
  for (int lane = 0; lane < 8; ++lane) {
    all[lane] =
        _mm256_set1_epi32(static_cast<int>(table[indices[lane % 4 * 8 + lane / 4 * 4 + i]]));
  }
  const __m256i low = _mm256_blend_epi32(_mm256_blend_epi32(all[0], all[1], 0x02),
                                         _mm256_blend_epi32(all[2], all[3], 0x08), 0x0C);
  const __m256i high = _mm256_blend_epi32(_mm256_blend_epi32(all[4], all[5], 0x20),
                                          _mm256_blend_epi32(all[6], all[7], 0x80), 0xC0);
  return AsWords(_mm256_blend_epi32(low, high, 0xF0));
}

// Its magnitudes are halved and centred on 32, and so fit in six bits.
struct IQ3_XXSUnpacker : Unpacker<WeightType::kIQ3_XXS, Codes::kSixBits> {
  // The finished codes of every entry under every four signs, which are the index's high byte.
  // They take 16 KiB, half of the smallest L1 cache.
  static constexpr auto kSignedEntries = [] {
    std::array<uint32_t, 4096> table = {};
    for (size_t i = 0; i < table.size(); ++i) {
      for (int j = 0; j < 4; ++j) {
        const uint32_t magnitude = (formats::kIq3Xxs[i % 256] >> 8 * j & 0xFF) / 2;
        table[i] |= ((i >> (8 + j) & 1) != 0 ? 32 - magnitude : 32 + magnitude) << 8 * j;
      }
    }
    return table;
  }();

  using Prepared = Indices[2];

  static HWY_INLINE void Prepare(const uint8_t* block, Prepared& indices) {
    const Words signs = CompleteSigns(SpreadFields<7>(LoadGroupWords<4>(block + 66)));
    // Interleaving works within 16 bytes, so each half first gets 8 bytes of either half span.
    const Words spread = AsWords(_mm256_permute4x64_epi64(Raw(signs), 0xD8));
    const __m256i even = Raw(spread & 0x0F0F0F0FU);
    const __m256i odd = Raw(spread >> 4 & 0x0F0F0F0FU);
    indices[0].Set(Load32(block + 2, 32, 0), AsWords(_mm256_unpacklo_epi8(even, odd)));
    indices[1].Set(Load32(block + 2, 32, 1), AsWords(_mm256_unpackhi_epi8(even, odd)));
  }

  static HWY_INLINE Weights Unpack(const uint8_t* block, const Prepared& indices, int part) {
    Weights w;
    YOKE_CPU_UNROLL
    for (int i = 0; i < 4; ++i) w.codes[i] = LookUpLanes(kSignedEntries, indices[part], i);
    w.scales = OddScales(block, 0.5F, Load16(block + 66, 16, part) >> 28);
    w.offsets = w.scales * -32.0F;
    return w;
  }
};

// With its signs, this codebook would fill the L1 cache, so they are applied afterwards. The
// magnitudes are odd and centred on 16, so flipping bits 1 to 4 of a code negates it.
struct IQ3_SUnpacker : Unpacker<WeightType::kIQ3_S, Codes::kFiveBits> {
  static constexpr auto kPositiveEntries = [] {
    std::array<uint32_t, 512> table = formats::kIq3S;
    for (uint32_t& entry : table) entry += 0x10101010U;
    return table;
  }();

  using Prepared = Indices[2];

  static HWY_INLINE void Prepare(const uint8_t* block, Prepared& indices) {
    YOKE_CPU_UNROLL
    for (int part = 0; part < 2; ++part) {
      const Words tops = LookUp(Load16(block + 66, 0, 0), Lanes(part) / 2 * 0x01010101U);
      const Words bits = tops & SignBits(0) << Lanes(0) % 2 * 4;
      indices[part].Set(Load32(block + 2, 32, part),
                        AsWords(_mm256_min_epu8(Raw(bits), _mm256_set1_epi8(1))));
    }
  }

  static HWY_INLINE Weights Unpack(const uint8_t* block, const Prepared& indices, int part) {
    Weights w;
    YOKE_CPU_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Words negative = SignBytes(block + 74, i, part) >> i % 2 * 4 & SignBits(0);
      const Words flips = AsWords(_mm256_sign_epi8(_mm256_set1_epi8(0x1E), Raw(negative)));
      w.codes[i] = LookUpLanes(kPositiveEntries, indices[part], i) ^ flips;
    }
    w.scales = IQ3_SScales(block, part);
    w.offsets = w.scales * -16.0F;
    return w;
  }
};

}  // namespace
}  // namespace yoke::cpu::avx2

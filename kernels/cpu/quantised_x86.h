// What the AVX2 and AVX-512 builds of the quantised products share. Everything that those files
// need is included here, before they change the target, so that no library code is compiled for it.
#pragma once

// GCC 12 warns about the deliberately undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <hwy/base.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "common/arithmetic.h"
#include "kernels/cpu/quantised.h"
#include "kernels/formats/codebooks.h"
#include "kernels/formats/lookup_quants.h"

namespace yoke::cpu {

// What the codes of a format can be. Narrower codes let AVX2 add more products in 16 bits.
enum class Codes : uint8_t {
  kFiveBits,  // 0..31, with an offset.
  kSixBits,   // 0..63, with an offset.
  kSigned,    // With no offset.
};

// Entries of four bytes, among which there are only eight different values.
template <size_t kEntries>
struct Codebook {
  constexpr Codebook(const std::array<uint32_t, kEntries>& entries, int shift) {
    for (size_t i = 0; i < kEntries; ++i) words[i] = entries[i] >> shift;
    uint64_t present = 0;
    for (const uint32_t word : words) {
      for (int at = 0; at < 32; at += 8) present |= uint64_t{1} << (word >> at & 63);
    }
    for (size_t i = 0; i < kEntries; ++i) {
      for (int at = 0; at < 32; at += 8) {
        const uint8_t byte = words[i] >> at;
        const uint32_t rank = std::popcount(present & ((uint64_t{1} << byte) - 1));
        bytes_by_rank[rank] = byte;
        ranks[i % ranks.size()] |= rank << (at + i / ranks.size() * 4);
      }
    }
  }

  std::array<uint32_t, kEntries> words = {};
  // The same in half the room: word i has the ranks of entry i's bytes in its low nibbles, and
  // those of entry i + kEntries / 2 in its high ones.
  alignas(64) std::array<uint32_t, kEntries / 2> ranks = {};
  std::array<uint8_t, 16> bytes_by_rank = {};
};

// Four 16-bit values that lie `stride` bytes apart.
HWY_INLINE int64_t GatherFourShorts(const uint8_t* bytes, ptrdiff_t stride) {
  uint64_t four = 0;
  YOKE_CPU_UNROLL
  for (int i = 0; i < 4; ++i) four |= uint64_t{formats::ReadWord<2>(bytes + i * stride)} << 16 * i;
  return static_cast<int64_t>(four);
}

}  // namespace yoke::cpu

// What the AVX2 and AVX-512 builds of the quantised GEMM share. Everything that those files need is
// included here, before they change the target, so that no library code is compiled for it.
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
#include <type_traits>

#include "common/base/arithmetic.h"
#include "kernels/cpu/gemm/quantised.h"
#include "kernels/formats/codebooks.h"
#include "kernels/formats/lookup_quants.h"

namespace yoke::cpu {

// What the codes of a format can be. Narrower codes let AVX2 add more products in 16 bits.
enum class Codes : uint8_t {
  kFiveBits,  // 0..31, with an offset.
  kSixBits,   // 0..63, with an offset.
  kRaised,    // -64..63 plus kRaisedBy, with no offset.
  kSigned,    // With no offset.
};

inline constexpr int8_t kRaisedBy = 64;

// Four 16-bit values that lie `stride` bytes apart.
HWY_INLINE int64_t GatherFourShorts(const uint8_t* bytes, ptrdiff_t stride) {
  uint64_t four = 0;
  YOKE_CPU_UNROLL
  for (int i = 0; i < 4; ++i) four |= uint64_t{formats::ReadWord<2>(bytes + i * stride)} << 16 * i;
  return static_cast<int64_t>(four);
}

}  // namespace yoke::cpu

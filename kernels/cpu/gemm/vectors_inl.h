// The vector operations that AVX2 and AVX-512 spell alike but for the width. The including file
// defines YOKE_TARGET, the integer vector types of full and of half width, and YOKE_INTRINSIC,
// which adds the width's prefix to an intrinsic's name.
#pragma once

namespace yoke::cpu::YOKE_TARGET {
namespace {

using Words = uint32_t __attribute__((vector_size(sizeof(YOKE_VECTOR))));
using Floats = float __attribute__((vector_size(sizeof(YOKE_VECTOR))));

HWY_INLINE YOKE_VECTOR Raw(Words words) { return reinterpret_cast<YOKE_VECTOR>(words); }
HWY_INLINE Words AsWords(YOKE_VECTOR raw) { return reinterpret_cast<Words>(raw); }

HWY_INLINE Words WidenShorts(YOKE_HALF_VECTOR shorts) {
  return AsWords(YOKE_INTRINSIC(cvtepu16_epi32)(shorts));
}
HWY_INLINE Floats WidenHalves(YOKE_HALF_VECTOR halves) { return YOKE_INTRINSIC(cvtph_ps)(halves); }
HWY_INLINE Floats ToFloats(Words integers) { return YOKE_INTRINSIC(cvtepi32_ps)(Raw(integers)); }
HWY_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return YOKE_INTRINSIC(fmadd_ps)(a, b, c); }

// These three work within each 16 bytes.
HWY_INLINE Words LookUp(Words table, Words indices) {
  return AsWords(YOKE_INTRINSIC(shuffle_epi8)(Raw(table), Raw(indices)));
}
HWY_INLINE void Interleave32(Words a, Words b, Words& low, Words& high) {
  low = AsWords(YOKE_INTRINSIC(unpacklo_epi32)(Raw(a), Raw(b)));
  high = AsWords(YOKE_INTRINSIC(unpackhi_epi32)(Raw(a), Raw(b)));
}
HWY_INLINE void Interleave64(Words a, Words b, Words& low, Words& high) {
  low = AsWords(YOKE_INTRINSIC(unpacklo_epi64)(Raw(a), Raw(b)));
  high = AsWords(YOKE_INTRINSIC(unpackhi_epi64)(Raw(a), Raw(b)));
}

}  // namespace
}  // namespace yoke::cpu::YOKE_TARGET

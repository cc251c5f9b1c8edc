// The vector operations that quantised_inl.h is written in, for AVX-512 with VNNI. A vector is a
// whole span: the two vectors of quantised_avx2.cc, which describes the operations, side by side.
#include "kernels/cpu/gemm/quantised_x86.h"

HWY_PUSH_ATTRIBUTES("avx2,fma,f16c,bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

#define YOKE_TARGET avx512
#define YOKE_VECTOR __m512i
#define YOKE_HALF_VECTOR __m256i
#define YOKE_INTRINSIC(name) _mm512_##name
#include "kernels/cpu/gemm/vectors_inl.h"

namespace yoke::cpu::avx512 {
namespace {

HWY_INLINE Words Lanes(int /*part*/) {
  return Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

HWY_INLINE Words Load32(const uint8_t* bytes, ptrdiff_t stride, int /*part*/) {
  const __m256i first = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes));
  if (stride == 0) return AsWords(_mm512_broadcast_i64x4(first));
  const __m256i second = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + stride));
  return AsWords(_mm512_inserti64x4(_mm512_castsi256_si512(first), second, 1));
}

HWY_INLINE Words Load16(const uint8_t* bytes, ptrdiff_t stride, int /*part*/) {
  const __m512i first =
      _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
  if (stride == 0) return AsWords(first);
  const __m128i second = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes + stride));
  return AsWords(_mm512_mask_broadcast_i32x4(first, 0xFF00, second));
}

HWY_INLINE Words OfPart(__m256i first, __m256i second, int /*part*/) {
  return AsWords(_mm512_inserti64x4(_mm512_castsi256_si512(first), second, 1));
}

HWY_INLINE Words NegateWhere(Words values, Words flags, Words bits) {
  return AsWords(_mm512_mask_sub_epi8(Raw(values), _mm512_test_epi8_mask(Raw(flags), Raw(bits)),
                                      _mm512_setzero_si512(), Raw(values)));
}

HWY_INLINE __m256i GatherShorts(const uint8_t* bytes, ptrdiff_t stride, int /*part*/) {
  const int64_t first = GatherFourShorts(bytes, stride);
  const int64_t second = GatherFourShorts(bytes + 4 * stride, stride);
  return _mm256_set_epi64x(second, second, first, first);
}

HWY_INLINE __m256i BroadcastShort(const uint8_t* bytes) {
  return _mm256_set1_epi16(static_cast<int16_t>(formats::ReadWord<2>(bytes)));
}

HWY_INLINE __m256 FoldToEight(Floats floats) {
  return _mm256_add_ps(_mm512_castps512_ps256(floats), _mm512_extractf32x8_ps(floats, 1));
}

// The instruction wants unsigned weights, so signed ones are raised by 128, and 128 times the
// input's `sums` is taken off again. Floats hold all these integers exactly.
template <Codes kCodes>
HWY_INLINE Floats DotLanes(const Words (&weights)[4], const Words (&input)[4], Floats sums) {
  constexpr bool kRaise = kCodes == Codes::kSigned;
  __m512i dots = _mm512_setzero_si512();
  YOKE_CPU_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Words codes = kRaise ? weights[i] ^ 0x80808080U : weights[i];
    dots = _mm512_dpbusd_epi32(dots, Raw(codes), Raw(input[i]));
  }
  const Floats floats = ToFloats(AsWords(dots));
  return kRaise ? MulAdd(sums, _mm512_set1_ps(-128), floats) : floats;
}

}  // namespace
}  // namespace yoke::cpu::avx512

#include "kernels/cpu/gemm/iq3_avx512_inl.h"
#include "kernels/cpu/gemm/quantised_inl.h"

HWY_POP_ATTRIBUTES

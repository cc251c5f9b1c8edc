// The vector operations that quantised_inl.h is written in, for AVX2. A vector is half a span.
#include "kernels/cpu/gemm/quantised_x86.h"

HWY_PUSH_ATTRIBUTES("avx2,fma,f16c,bmi2")

#define YOKE_TARGET avx2
#define YOKE_VECTOR __m256i
#define YOKE_HALF_VECTOR __m128i
#define YOKE_INTRINSIC(name) _mm256_##name
#include "kernels/cpu/gemm/vectors_inl.h"

namespace yoke::cpu::avx2 {
namespace {

// The span's lanes that vector `part` holds.
HWY_INLINE Words Lanes(int part) { return Words{0, 1, 2, 3, 4, 5, 6, 7} + 8U * part; }

// 32 bytes for each half of a span. Those of the second half lie `stride` bytes later.
HWY_INLINE Words Load32(const uint8_t* bytes, ptrdiff_t stride, int part) {
  return AsWords(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + part * stride)));
}

// Likewise, 16 bytes twice over.
HWY_INLINE Words Load16(const uint8_t* bytes, ptrdiff_t stride, int part) {
  return AsWords(_mm256_broadcastsi128_si256(
      _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes + part * stride))));
}

// Of 32 bytes for each half of a span, those that vector `part` holds.
HWY_INLINE Words OfPart(__m256i first, __m256i second, int part) {
  return AsWords(part == 0 ? first : second);
}

// Negates each byte of `values` whose byte in `flags` has the one bit that `bits` has there.
HWY_INLINE Words NegateWhere(Words values, Words flags, Words bits) {
  return AsWords(
      _mm256_sign_epi8(Raw(values), _mm256_add_epi8(Raw(flags & bits), _mm256_set1_epi8(0x7F))));
}

// Gives each lane the 16 bits of its group, where those of successive groups lie `stride` apart.
HWY_INLINE __m128i GatherShorts(const uint8_t* bytes, ptrdiff_t stride, int part) {
  return _mm_set1_epi64x(GatherFourShorts(bytes + 4 * stride * part, stride));
}

HWY_INLINE __m128i BroadcastShort(const uint8_t* bytes) {
  return _mm_set1_epi16(static_cast<int16_t>(formats::ReadWord<2>(bytes)));
}

HWY_INLINE __m256 FoldToEight(Floats floats) { return floats; }

// Each lane's exact sum of 16 products. The instruction multiplies unsigned by signed bytes and
// adds pairs in 16 bits, which hold 8 products of 31 * 127, 4 of 63 * 127, or 2 of 128 * 127.
template <Codes kCodes>
HWY_INLINE Floats DotLanes(const Words (&weights)[4], const Words (&input)[4], Floats /*sums*/) {
  constexpr int kAddends = kCodes == Codes::kFiveBits ? 4 : kCodes == Codes::kSixBits ? 2 : 1;
  Words dots = {};
  __m256i pairs = _mm256_setzero_si256();
  YOKE_CPU_UNROLL
  for (int i = 0; i < 4; ++i) {
    const __m256i w = Raw(weights[i]);
    const __m256i x = Raw(input[i]);
    const __m256i products = kCodes == Codes::kSigned
                                 ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))
                                 : _mm256_maddubs_epi16(w, x);
    pairs = i % kAddends == 0 ? products : _mm256_add_epi16(pairs, products);
    if ((i + 1) % kAddends == 0) dots += AsWords(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
  return ToFloats(dots);
}

}  // namespace
}  // namespace yoke::cpu::avx2

#include "kernels/cpu/gemm/iq3_avx2_inl.h"
#include "kernels/cpu/gemm/quantised_inl.h"

HWY_POP_ATTRIBUTES

// The quantised products, written once for any vector width. The including file defines YOKE_TARGET
// and, in that namespace, the vector operations and the IQ3 unpackers.
#pragma once

#include "kernels/cpu/gemm/codebook_unpackers_inl.h"
#include "kernels/cpu/gemm/span_reader_inl.h"
#include "kernels/cpu/gemm/unpackers_inl.h"

namespace yoke::cpu::YOKE_TARGET {
namespace {

constexpr ptrdiff_t kLanes = sizeof(Words) / sizeof(uint32_t);
constexpr int kParts = kSpanLanes / kLanes;  // Vectors that make up a span.

template <class Vector, class Lane>
HWY_INLINE Vector LoadPart(const Lane (&lanes)[kSpanLanes], int part) {
  Vector vector;
  memcpy(&vector, lanes + part * kLanes, sizeof(vector));
  return vector;
}

template <class Vector, class Lane>
HWY_INLINE void StorePart(Vector vector, Lane (&lanes)[kSpanLanes], int part) {
  memcpy(lanes + part * kLanes, &vector, sizeof(vector));
}

struct Input {
  Words codes[4];
  Floats scales;
  Floats sums;
};

HWY_INLINE Input LoadInput(const InputSpan& span, int part) {
  Input x;
  YOKE_CPU_UNROLL
  for (int i = 0; i < 4; ++i) x.codes[i] = LoadPart<Words>(span.codes[i], part);
  x.scales = LoadPart<Floats>(span.scales, part);
  x.sums = LoadPart<Floats>(span.sums, part);
  return x;
}

HWY_INLINE Weights LoadWeights(const WeightSpan& span, int part) {
  Weights w;
  YOKE_CPU_UNROLL
  for (int i = 0; i < 4; ++i) w.codes[i] = LoadPart<Words>(span.codes[i], part);
  w.scales = LoadPart<Floats>(span.scales, part);
  w.offsets = LoadPart<Floats>(span.offsets, part);
  return w;
}

// All arithmetic goes through Accumulate and StoreTotals, so one row and many agree to the bit.
template <Codes kCodes>
HWY_INLINE Floats Accumulate(const Weights& w, const Input& x, Floats total) {
  Floats dots = DotLanes<kCodes>(w.codes, x.codes, x.sums);
  // Floats hold all these integers exactly.
  if (kCodes == Codes::kRaised) dots = MulAdd(x.sums, Floats{} - kRaisedBy, dots);
  constexpr bool kHasOffset = kCodes == Codes::kFiveBits || kCodes == Codes::kSixBits;
  const Floats scaled = kHasOffset ? MulAdd(w.scales, dots, w.offsets * x.sums) : w.scales * dots;
  return MulAdd(scaled, x.scales, total);
}

HWY_INLINE void StoreTotals(const Floats (&totals)[kTileOutputs], float* results) {
  const __m256 halves =
      _mm256_hadd_ps(_mm256_hadd_ps(FoldToEight(totals[0]), FoldToEight(totals[1])),
                     _mm256_hadd_ps(FoldToEight(totals[2]), FoldToEight(totals[3])));
  _mm_storeu_ps(results,
                _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1)));
}

// Decoding: weights go from memory through registers, in the order in which they lie.
template <class Format, int kRows>
void MultiplyFewRows(const Product& product) {
  ReaderScratch<Format> scratch;
  SpanReader<Format> reader(product.matrix, scratch);
  const int spans = DivideUp(product.matrix.columns, kSpanWeights);
  const InputSpan* inputs[kRows];
  for (int r = 0; r < kRows; ++r) inputs[r] = static_cast<const InputSpan*>(product.inputs[r]);
  for (int first = 0; first < product.outputs; first += kTileOutputs) {
    Floats totals[kRows][kTileOutputs] = {};
    for (int output = 0; output < std::min(kTileOutputs, product.outputs - first); ++output) {
      const int row = product.first_output + first + output;
      Floats running[kRows] = {};
      for (int span = 0; span < spans; ++span) {
        reader.Seek(row, span);
        YOKE_CPU_UNROLL
        for (int part = 0; part < kParts; ++part) {
          const Weights w = reader.Unpack(part);
          YOKE_CPU_UNROLL
          for (int r = 0; r < kRows; ++r) {
            running[r] =
                Accumulate<Format::kCodes>(w, LoadInput(inputs[r][span], part), running[r]);
          }
        }
      }
      YOKE_CPU_UNROLL
      for (int r = 0; r < kRows; ++r) totals[r][output] = running[r];
    }
    for (int r = 0; r < kRows; ++r) StoreTotals(totals[r], product.results[r] + first);
  }
}

// Unpacks kTileOutputs rows from output `first` on. The product's last row fills any gap.
template <class Format>
void UnpackTileOf(const Product& product, int first, WeightSpan* HWY_RESTRICT tile) {
  ReaderScratch<Format> scratch;
  SpanReader<Format> reader(product.matrix, scratch);
  const int spans = DivideUp(product.matrix.columns, kSpanWeights);
  for (int output = first; output < first + kTileOutputs; ++output) {
    const int row = product.first_output + std::min(output, product.outputs - 1);
    for (int span = 0; span < spans; ++span, ++tile) {
      reader.Seek(row, span);
      YOKE_CPU_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const Weights w = reader.Unpack(part);
        YOKE_CPU_UNROLL
        for (int i = 0; i < 4; ++i) StorePart(w.codes[i], tile->codes[i], part);
        StorePart(w.scales, tile->scales, part);
        StorePart(w.offsets, tile->offsets, part);
      }
    }
  }
}

template <Codes kCodes>
HWY_INLINE void MultiplyTile(const WeightSpan* tile, ptrdiff_t spans, const InputSpan* input,
                             float* results) {
  Floats totals[kTileOutputs] = {};
  for (ptrdiff_t span = 0; span < spans; ++span) {
    YOKE_CPU_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Input x = LoadInput(input[span], part);
      YOKE_CPU_UNROLL
      for (int output = 0; output < kTileOutputs; ++output) {
        const Weights w = LoadWeights(tile[output * spans + span], part);
        totals[output] = Accumulate<kCodes>(w, x, totals[output]);
      }
    }
  }
  StoreTotals(totals, results);
}

using UnpackTile = void (*)(const Product& product, int first, WeightSpan* tile);

// Prompts: a few rows of weights are unpacked into the nearest cache, and serve every input row.
template <Codes kCodes>
void MultiplyRows(const Product& product, UnpackTile unpack) {
  const ptrdiff_t spans = DivideUp(product.matrix.columns, kSpanWeights);
  auto* tile = static_cast<WeightSpan*>(product.tile);
  for (int first = 0; first < product.outputs; first += kTileOutputs) {
    unpack(product, first, tile);
    for (int row = 0; row < product.rows; ++row) {
      MultiplyTile<kCodes>(tile, spans, static_cast<const InputSpan*>(product.inputs[row]),
                           product.results[row] + first);
    }
  }
}

// Uses the first of the unpackers that fits, so that a new format works before it has one.
template <class Format, class... Others>
void MultiplyWith(const Product& product) {
  if (product.matrix.type == Format::kType) {
    if (product.rows == 1) return MultiplyFewRows<Format, 1>(product);
    // Codebook lookups leave the vector units idle enough to multiply more rows meanwhile.
    if constexpr (kPrepares<Format>) {
      if (product.rows == 2) return MultiplyFewRows<Format, 2>(product);
      if (product.rows == 3) return MultiplyFewRows<Format, 3>(product);
      if (product.rows == 4) return MultiplyFewRows<Format, 4>(product);
    }
    return MultiplyRows<Format::kCodes>(product, UnpackTileOf<Format>);
  }
  if constexpr (sizeof...(Others) > 0) {
    MultiplyWith<Others...>(product);
  } else {
    portable::MultiplyQuantised(product);
  }
}

}  // namespace

void MultiplyQuantised(const Product& product) {  // NOLINT(misc-definitions-in-headers)
  using enum WeightType;
  MultiplyWith<NibbleKUnpacker<kQ4_K, 4>, NibbleKUnpacker<kQ5_K, 5>, Q6_KUnpacker, Q8_0Unpacker,
               Q2_KUnpacker, Q3_KUnpacker, NibbleUnpacker<kQ4_0, 4, false>,
               NibbleUnpacker<kQ4_1, 4, true>, NibbleUnpacker<kQ5_0, 5, false>,
               NibbleUnpacker<kQ5_1, 5, true>, IQ4_NLUnpacker, IQ4_XSUnpacker, MXFP4Unpacker,
               Q2_0Unpacker, IQ1_SUnpacker, IQ1_MUnpacker, IQ2_XXSUnpacker, IQ2_XSUnpacker,
               IQ2_SUnpacker, IQ3_XXSUnpacker, IQ3_SUnpacker>(product);
}

}  // namespace yoke::cpu::YOKE_TARGET

// The quantised GEMV and GEMM, written once for any vector width. The including file defines
// YOKE_TARGET and, in that namespace, the vector operations and the IQ3 unpackers.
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

// GEMV, for decode: weights go from memory through registers, in the order in which they lie.
template <class Format, int kRows>
void MultiplyFewRows(const GemmTask& task) {
  ReaderScratch<Format> scratch;
  SpanReader<Format> reader(task.matrix, scratch);
  const int spans = DivideUp(task.matrix.columns, kSpanWeights);
  const InputSpan* inputs[kRows];
  for (int r = 0; r < kRows; ++r) inputs[r] = static_cast<const InputSpan*>(task.inputs[r]);
  for (int first = 0; first < task.outputs; first += kTileOutputs) {
    Floats totals[kRows][kTileOutputs] = {};
    for (int output = 0; output < std::min(kTileOutputs, task.outputs - first); ++output) {
      const int row = task.first_output + first + output;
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
    for (int r = 0; r < kRows; ++r) StoreTotals(totals[r], task.results[r] + first);
  }
}

// Unpacks kTileOutputs rows from output `first` on. The task's last row fills any gap.
template <class Format>
void UnpackTileOf(const GemmTask& task, int first, WeightSpan* HWY_RESTRICT tile) {
  ReaderScratch<Format> scratch;
  SpanReader<Format> reader(task.matrix, scratch);
  const int spans = DivideUp(task.matrix.columns, kSpanWeights);
  for (int output = first; output < first + kTileOutputs; ++output) {
    const int row = task.first_output + std::min(output, task.outputs - 1);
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

using UnpackTile = void (*)(const GemmTask& task, int first, WeightSpan* tile);

// GEMM, for prefill: a few rows of weights are unpacked into the L1 cache, and serve every input
// row.
template <Codes kCodes>
void MultiplyRows(const GemmTask& task, UnpackTile unpack) {
  const ptrdiff_t spans = DivideUp(task.matrix.columns, kSpanWeights);
  auto* tile = static_cast<WeightSpan*>(task.weight_tile);
  for (int first = 0; first < task.outputs; first += kTileOutputs) {
    unpack(task, first, tile);
    for (int row = 0; row < task.rows; ++row) {
      MultiplyTile<kCodes>(tile, spans, static_cast<const InputSpan*>(task.inputs[row]),
                           task.results[row] + first);
    }
  }
}

// Uses the first of the unpackers that fits, so that a new format works before it has one.
template <class Format, class... Others>
void MultiplyWith(const GemmTask& task) {
  if (task.matrix.type == Format::kType) {
    if (task.rows == 1) return MultiplyFewRows<Format, 1>(task);
    // Codebook lookups leave the vector units idle enough to multiply more rows meanwhile.
    if constexpr (kPrepares<Format>) {
      if (task.rows == 2) return MultiplyFewRows<Format, 2>(task);
      if (task.rows == 3) return MultiplyFewRows<Format, 3>(task);
      if (task.rows == 4) return MultiplyFewRows<Format, 4>(task);
    }
    return MultiplyRows<Format::kCodes>(task, UnpackTileOf<Format>);
  }
  if constexpr (sizeof...(Others) > 0) {
    MultiplyWith<Others...>(task);
  } else {
    portable::MultiplyQuantised(task);
  }
}

}  // namespace

void MultiplyQuantised(const GemmTask& task) {  // NOLINT(misc-definitions-in-headers)
  using enum WeightType;
  MultiplyWith<NibbleKUnpacker<kQ4_K, 4>, NibbleKUnpacker<kQ5_K, 5>, Q6_KUnpacker, Q8_0Unpacker,
               Q2_KUnpacker, Q3_KUnpacker, NibbleUnpacker<kQ4_0, 4, false>,
               NibbleUnpacker<kQ4_1, 4, true>, NibbleUnpacker<kQ5_0, 5, false>,
               NibbleUnpacker<kQ5_1, 5, true>, IQ4_NLUnpacker, IQ4_XSUnpacker, MXFP4Unpacker,
               NVFP4Unpacker, Q2_0Unpacker, IQ1_SUnpacker, IQ1_MUnpacker, IQ2_XXSUnpacker,
               IQ2_XSUnpacker, IQ2_SUnpacker, IQ3_XXSUnpacker, IQ3_SUnpacker>(task);
}

}  // namespace yoke::cpu::YOKE_TARGET

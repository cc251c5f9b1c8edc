// The quantised products, written once for any vector width. The including file defines YOKE_TARGET
// and, in that namespace, the vector operations.
#pragma once

#include "kernels/cpu/codebook_unpackers_inl.h"
#include "kernels/cpu/unpackers_inl.h"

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
  const Floats dots = DotLanes<kCodes>(w.codes, x.codes, x.sums);
  const Floats scaled =
      kCodes == Codes::kSigned ? w.scales * dots : MulAdd(w.scales, dots, w.offsets * x.sums);
  return MulAdd(scaled, x.scales, total);
}

HWY_INLINE void StoreTotals(const Floats (&totals)[kTileOutputs], float* results) {
  const __m256 halves =
      _mm256_hadd_ps(_mm256_hadd_ps(FoldToEight(totals[0]), FoldToEight(totals[1])),
                     _mm256_hadd_ps(FoldToEight(totals[2]), FoldToEight(totals[3])));
  _mm_storeu_ps(results,
                _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1)));
}

// Reads a matrix span by span. A row's last span may run on into the next row, whose weights then
// meet zeros; only at the end of the matrix must it be copied and padded.
template <class Format>
class SpanReader {
 public:
  HWY_INLINE explicit SpanReader(const HostMatrix& matrix)
      : data_(reinterpret_cast<const uint8_t*>(matrix.data)),
        row_bytes_(matrix.row_stride_bytes),
        end_(data_ + (matrix.rows - 1) * row_bytes_ + WeightBytes(Format::kType, matrix.columns)) {}

  HWY_INLINE const uint8_t* Read(int row, ptrdiff_t span) {
    const uint8_t* bytes = data_ + row * row_bytes_ + span * Format::kBytes;
    PrefetchAhead<Format::kBytes>(bytes);
    if (Format::kBlock == Format::kBytes || HWY_LIKELY(end_ - bytes >= Format::kBytes))
      return bytes;
    memset(padded_, 0, sizeof(padded_));
    memcpy(padded_, bytes, end_ - bytes);
    return padded_;
  }

 private:
  const uint8_t* data_;
  int64_t row_bytes_;
  const uint8_t* end_;
  uint8_t padded_[Format::kBytes];
};

// Decoding: weights go from memory through registers, in the order in which they lie.
template <class Format>
void MultiplyOneRow(const Product& product) {
  SpanReader<Format> reader(product.matrix);
  const int spans = DivideUp(product.matrix.columns, kSpanWeights);
  const auto* input = static_cast<const InputSpan*>(product.inputs[0]);
  for (int first = 0; first < product.outputs; first += kTileOutputs) {
    Floats totals[kTileOutputs] = {};
    for (int output = 0; output < std::min(kTileOutputs, product.outputs - first); ++output) {
      const int row = product.first_output + first + output;
      Floats total = {};
      for (int span = 0; span < spans; ++span) {
        const uint8_t* bytes = reader.Read(row, span);
        YOKE_CPU_UNROLL
        for (int part = 0; part < kParts; ++part) {
          const Weights w = Format::Unpack(bytes, part);
          total = Accumulate<Format::kCodes>(w, LoadInput(input[span], part), total);
        }
      }
      totals[output] = total;
    }
    StoreTotals(totals, product.results[0] + first);
  }
}

template <class Format>
void UnpackRowOf(const HostMatrix& matrix, int row, WeightSpan* HWY_RESTRICT spans) {
  SpanReader<Format> reader(matrix);
  for (int span = 0; span < DivideUp(matrix.columns, kSpanWeights); ++span) {
    const uint8_t* bytes = reader.Read(row, span);
    YOKE_CPU_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Weights w = Format::Unpack(bytes, part);
      YOKE_CPU_UNROLL
      for (int i = 0; i < 4; ++i) StorePart(w.codes[i], spans[span].codes[i], part);
      StorePart(w.scales, spans[span].scales, part);
      StorePart(w.offsets, spans[span].offsets, part);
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

using UnpackRow = void (*)(const HostMatrix& matrix, int row, WeightSpan* spans);

// Prompts: a few rows of weights are unpacked into the nearest cache, and serve every input row.
template <Codes kCodes>
void MultiplyRows(const Product& product, UnpackRow unpack) {
  const ptrdiff_t spans = DivideUp(product.matrix.columns, kSpanWeights);
  auto* tile = static_cast<WeightSpan*>(product.tile);
  for (int first = 0; first < product.outputs; first += kTileOutputs) {
    for (int output = 0; output < kTileOutputs; ++output) {
      const int row = product.first_output + std::min(first + output, product.outputs - 1);
      unpack(product.matrix, row, tile + output * spans);
    }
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
    if (product.rows == 1) return MultiplyOneRow<Format>(product);
    return MultiplyRows<Format::kCodes>(product, UnpackRowOf<Format>);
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

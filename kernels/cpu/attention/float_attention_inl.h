// Attention over one page. kernels.cc includes this once for each instruction set.
//
// Keys are stored transposed, so scores and weighted values are the same kind of GEMM, in which
// every result has a lane of its own and is summed in one order.

namespace yoke::cpu::HWY_NAMESPACE {
namespace {

// out[row][column] += the sum over k < depth of factors[row][k] * halves[k][column].
struct PageGemm {
  const float* factors;
  ptrdiff_t factor_stride;
  const hwy::float16_t* halves;
  const uint16_t* upcoming;  // Of the same size as `halves`, to prefetch.
  ptrdiff_t depth;
  ptrdiff_t columns;
  float* out;
  ptrdiff_t out_stride;
};

template <int kRows, int kVectors>
HWY_INLINE void MultiplyStrip(const PageGemm& p, int first_row, ptrdiff_t column) {
  const float* factors = p.factors + first_row * p.factor_stride;
  float* out = p.out + first_row * p.out_stride + column;
  Floats totals[kRows][kVectors];
  YOKE_CPU_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    totals[i / kVectors][i % kVectors] =
        LoadFloats(out + i / kVectors * p.out_stride + i % kVectors * kLanes);
  }
  for (ptrdiff_t k = 0; k < p.depth; ++k) {
    const ptrdiff_t at = k * p.columns + column;
    Floats halves[kVectors];
    YOKE_CPU_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v * kLanes % 32 == 0) __builtin_prefetch(p.upcoming + at + v * kLanes, 0, 2);
      halves[v] = LoadFloats(p.halves + at + v * kLanes);
    }
    YOKE_CPU_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = hn::Set(kFloats, factors[row * p.factor_stride + k]);
      YOKE_CPU_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        totals[row][v] = hn::MulAdd(factor, halves[v], totals[row][v]);
      }
    }
  }
  YOKE_CPU_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    hn::StoreU(totals[i / kVectors][i % kVectors], kFloats,
               out + i / kVectors * p.out_stride + i % kVectors * kLanes);
  }
}

// Multiplies the rows from `first_row` on, `kRows` at a time and then fewer.
template <int kRows = 4>
void MultiplyPage(const PageGemm& p, int rows, int first_row = 0) {
  constexpr int kVectors = kLanes == 16 || kRows <= 2 ? 4 : 2;
  for (; first_row + kRows <= rows; first_row += kRows) {
    for (ptrdiff_t column = 0; column < p.columns; column += kVectors * kLanes) {
      MultiplyStrip<kRows, kVectors>(p, first_row, column);
    }
  }
  if constexpr (kRows > 1) MultiplyPage<kRows - 1>(p, rows, first_row);
}

// Turns scores into weights, and brings `partial` to their scale.
HWY_INLINE void OnlineSoftmax(float* scores, int visible, int head_dim, Partial& partial) {
  std::fill(scores + visible, scores + kPageTokens, -INFINITY);
  Floats largest = hn::Set(kFloats, partial.max_score);
  for (ptrdiff_t i = 0; i < kPageTokens; i += kLanes) {
    largest = hn::Max(largest, LoadFloats(scores + i));
  }
  largest = hn::MaxOfLanes(kFloats, largest);
  if (hn::GetLane(largest) != partial.max_score) {
    const Floats factor = Exp(hn::Set(kFloats, partial.max_score) - largest);
    for (ptrdiff_t i = 0; i < head_dim; i += kLanes) {
      hn::StoreU(LoadFloats(partial.values + i) * factor, kFloats, partial.values + i);
    }
    partial.total *= hn::GetLane(factor);
    partial.max_score = hn::GetLane(largest);
  }
  Floats total = hn::Zero(kFloats);
  for (ptrdiff_t i = 0; i < kPageTokens; i += kLanes) {
    const Floats weight = Exp(LoadFloats(scores + i) - largest);
    hn::StoreU(weight, kFloats, scores + i);
    total += weight;
  }
  partial.total += SumLanes(total);
}

void VisitPage(const PageVisit& visit) {
  alignas(64) float scores[kMaxPageQueries][kPageTokens];
  memset(scores, 0, visit.queries * sizeof(scores[0]));
  MultiplyPage({.factors = visit.query[0],
                .factor_stride = kMaxHeadDim,
                .halves = reinterpret_cast<const hwy::float16_t*>(visit.keys),
                .upcoming = visit.values,
                .depth = visit.head_dim,
                .columns = kPageTokens,
                .out = scores[0],
                .out_stride = kPageTokens},
               visit.queries);
  for (int i = 0; i < visit.queries; ++i) {
    OnlineSoftmax(scores[i], visit.visible[i], visit.head_dim, visit.partials[i]);
  }
  // The depth stops short of stale values, which might not be finite.
  MultiplyPage({.factors = scores[0],
                .factor_stride = kPageTokens,
                .halves = reinterpret_cast<const hwy::float16_t*>(visit.values),
                .upcoming = visit.next_keys,
                .depth = visit.visible[visit.queries - 1],
                .columns = visit.head_dim,
                .out = visit.partials[0].values,
                .out_stride = sizeof(Partial) / sizeof(float)},
               visit.queries);
}

}  // namespace
}  // namespace yoke::cpu::HWY_NAMESPACE

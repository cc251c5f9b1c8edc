// What the ops in this folder have in common.
//
// Each is a struct of arguments with `parts()` independent parts in each row. A back end calls
// op(team, row, part) for all of them. A team is one thread on the CPU, and `kLanes` threads on a
// GPU, which all run the whole call and share the work of these:
//
//   team.Each(n, f)   calls f(i) for i < n. Equal indices go to the same thread in every call.
//   team.Map(n, f, g) calls g(i, f(i)).
//   team.Sum(n, f)    gives every thread the sum of f(i).
//   team.Max(n, f)    likewise the largest, of unsigned integers.
//   team.Once(f)      calls f() on one thread.
//   team.Sync()       makes what each thread wrote visible to the others.
//   team.Store(operand, index, value) and team.Load(operand, index)
//
// Map and Sum have several calls of f under way at once, and may repeat one, so f only reads.
#pragma once

#include <cmath>

#include "kernels/history.h"

namespace yoke::rowwise {

inline constexpr int kWarpLanes = 32;
inline constexpr int kBlockLanes = 256;

// Work on single values is cut into parts of this many, which a block takes at once.
inline constexpr int kPieceValues = kBlockLanes;

YOKE_PORTABLE int PiecesOf(int width) { return (width + kPieceValues - 1) / kPieceValues; }

template <class Team, class Visit>
YOKE_PORTABLE void EachInPiece(Team team, int piece, int width, Visit visit) {
  const int first = piece * kPieceValues;
  team.Each(width - first < kPieceValues ? width - first : kPieceValues,
            [&](int i) { visit(first + i); });
}

// out[i] = value(i)
template <class Team, class Value>
YOKE_PORTABLE void Fill(Team team, float* out, int count, Value value) {
  team.Map(count, value, [out](int i, float result) { out[i] = result; });
}

// Likewise, into an operand from its value number `first` on.
template <class Team, class Value>
YOKE_PORTABLE void Fill(Team team, const Operand& out, int64_t first, int count, Value value) {
  team.Map(count, value, [&](int i, float result) { team.Store(out, first + i, result); });
}

// Where a row's `column` lies among operands that follow one another, each with all rows.
YOKE_PORTABLE int64_t IndexIn(const Operand& first, const BatchRow& row, int column) {
  const int64_t line = int64_t{column / first.width} * row.rows + row.index;
  return line * first.width + column % first.width;
}

// A GPU's exact division branches, which makes each one wait for the one before.
YOKE_PORTABLE float Reciprocal(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, x);
#else
  return 1 / x;
#endif
}

YOKE_PORTABLE float Sigmoid(float x) { return Reciprocal(1 + expf(-x)); }
YOKE_PORTABLE float Silu(float x) { return x * Sigmoid(x); }
YOKE_PORTABLE float Softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// What an RMS norm multiplies `values` by.
template <class Team>
YOKE_PORTABLE float InverseRms(Team team, const float* values, int width, float epsilon) {
  const float squares = team.Sum(width, [&](int i) { return values[i] * values[i]; });
  return 1 / sqrtf(squares / static_cast<float>(width) + epsilon);
}

// A function that gives value i of the LayerNorm of `values`.
template <class Team>
YOKE_PORTABLE auto LayerNormOf(Team team, const float* values, int width, const float* scales,
                               const float* biases, float epsilon) {
  const auto count = static_cast<float>(width);
  const float mean = team.Sum(width, [&](int i) { return values[i]; }) / count;
  const float squares =
      team.Sum(width, [&](int i) { return (values[i] - mean) * (values[i] - mean); });
  const float scale = 1 / sqrtf(squares / count + epsilon);
  return [=](int i) { return (values[i] - mean) * scale * scales[i] + biases[i]; };
}

}  // namespace yoke::rowwise

// Row ops that belong to no particular kind of block.
#pragma once

#include "kernels/rowwise/team.h"

namespace yoke::rowwise {

// Writes a norm's result to `out`, or adds it there, and then scales the row.
struct Normalise {
  static constexpr int kLanes = kBlockLanes;
  Normed input;
  Rows out;
  bool adds = false;
  const float* scale = nullptr;  // One value, or null for 1.

  YOKE_PORTABLE static int parts() { return 1; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int /*part*/) const {
    const float* values = RowOf(input.rows, row.index);
    float* results = RowOf(out, row.index);
    const float inverse = InverseRms(team, values, out.width, input.epsilon);
    const float factor = scale != nullptr ? *scale : 1;
    Fill(team, results, out.width, [&](int i) {
      return factor * ((adds ? results[i] : 0) + values[i] * inverse * input.weights[i]);
    });
  }
};

// Each row's first `width` values x become cap * tanh(x / cap).
struct SoftCap {
  static constexpr int kLanes = kBlockLanes;
  Rows rows;
  int width = 0;
  float cap = 0;

  YOKE_PORTABLE int parts() const { return PiecesOf(width); }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int part) const {
    float* values = RowOf(rows, row.index);
    EachInPiece(team, part, width, [&](int i) { values[i] = cap * tanhf(values[i] / cap); });
  }
};

struct AddBiases {
  static constexpr int kLanes = kBlockLanes;
  Rows rows;
  const float* biases = nullptr;

  YOKE_PORTABLE static int parts() { return 1; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int /*part*/) const {
    float* values = RowOf(rows, row.index);
    Fill(team, values, rows.width, [&](int i) { return values[i] + biases[i]; });
  }
};

// Makes an operand of each row's first `width` values, and of zeros after them.
struct Pack {
  static constexpr int kLanes = kBlockLanes;
  Rows input;
  int width = 0;
  float silu_scale = 0;  // If not 0, a value x becomes SiLU(silu_scale * x).
  Operand out;

  YOKE_PORTABLE int parts() const { return PiecesOf(out.width); }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int part) const {
    EachInPiece(team, part, out.width, [&](int i) {
      const float value = i < width ? RowOf(input, row.index)[i] : 0;
      team.Store(out, int64_t{row.index} * out.width + i,
                 silu_scale != 0 ? Silu(silu_scale * value) : value);
    });
  }
};

// Multiplies each row of `operand` by sigmoid(weights . input).
struct GateOperand {
  static constexpr int kLanes = kBlockLanes;
  Rows input;
  const float* weights = nullptr;
  Operand operand;

  YOKE_PORTABLE static int parts() { return 1; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int /*part*/) const {
    const float* values = RowOf(input, row.index);
    const float gate =
        Sigmoid(team.Sum(input.width, [&](int i) { return values[i] * weights[i]; }));
    const int64_t first = int64_t{row.index} * operand.width;
    Fill(team, operand, first, operand.width,
         [&](int i) { return gate * team.Load(operand, first + i); });
  }
};

}  // namespace yoke::rowwise

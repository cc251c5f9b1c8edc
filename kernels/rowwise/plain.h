// Row ops that belong to no particular kind of block.
#pragma once

#include "kernels/rowwise/team.h"

namespace yoke::rowwise {

// Writes a norm's result to `out`, or adds it there, and then scales the row. `out` may be wider.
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
    const int width = input.rows.width;
    const float inverse = InverseRms(team, values, width, input.epsilon);
    const float factor = scale != nullptr ? *scale : 1;
    Fill(team, results, width, [&](int i) {
      return factor * ((adds ? results[i] : 0) + values[i] * inverse * input.weights[i]);
    });
  }
};

// A LayerNorm of each row's first `width` values.
struct LayerNormInPlace {
  static constexpr int kLanes = kWarpLanes;
  Rows rows;
  int width = 0;
  const float* scales = nullptr;
  const float* biases = nullptr;
  float epsilon = 0;

  YOKE_PORTABLE static int parts() { return 1; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int /*part*/) const {
    float* values = RowOf(rows, row.index);
    Fill(team, values, width, LayerNormOf(team, values, width, scales, biases, epsilon));
  }
};

// Copies `count` integers of each row, which lie side by side in `input`.
struct CopyIndices {
  static constexpr int kLanes = kBlockLanes;
  const int32_t* input = nullptr;
  int count = 0;
  Rows out;

  YOKE_PORTABLE static int parts() { return 1; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int /*part*/) const {
    auto* copies = reinterpret_cast<int32_t*>(RowOf(out, row.index));
    team.Each(count, [&](int i) { copies[i] = input[int64_t{row.index} * count + i]; });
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
  int64_t bias_stride = 0;  // From one row's to the next's.

  YOKE_PORTABLE static int parts() { return 1; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int /*part*/) const {
    float* values = RowOf(rows, row.index);
    const float* own = biases + row.index * bias_stride;
    Fill(team, values, rows.width, [&](int i) { return values[i] + own[i]; });
  }
};

// Makes an operand of each row's first `width` values, and of zeros after them. If the operand is
// narrower than that, further operands for all rows follow it.
struct Pack {
  static constexpr int kLanes = kBlockLanes;
  Rows input;
  int width = 0;
  float silu_scale = 0;  // If not 0, a value x becomes SiLU(silu_scale * x).
  Operand out;

  YOKE_PORTABLE int parts() const { return PiecesOf(columns()); }
  YOKE_PORTABLE int columns() const { return width > out.width ? width : out.width; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int part) const {
    EachInPiece(team, part, columns(), [&](int i) {
      const float value = i < width ? RowOf(input, row.index)[i] : 0;
      team.Store(out, IndexIn(out, row, i), silu_scale != 0 ? Silu(silu_scale * value) : value);
    });
  }
};

// Multiplies each row of `operand` by sigmoid(weights . input).
struct GateOperand {
  static constexpr int kLanes = kBlockLanes;
  Normed input;
  const float* weights = nullptr;
  Operand operand;

  YOKE_PORTABLE static int parts() { return 1; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int /*part*/) const {
    const float* values = RowOf(input.rows, row.index);
    const int width = input.rows.width;
    const float product = team.Sum(width, [&](int i) {
      return values[i] * (input.weights != nullptr ? input.weights[i] : 1) * weights[i];
    });
    const float gate =
        Sigmoid(product * (input.divides ? InverseRms(team, values, width, input.epsilon) : 1));
    const int64_t first = int64_t{row.index} * operand.width;
    Fill(team, operand, first, operand.width,
         [&](int i) { return gate * team.Load(operand, first + i); });
  }
};

}  // namespace yoke::rowwise

// Hyper-connections: row ops on a residual of several streams, which lie side by side in each row.
#pragma once

#include <algorithm>

#include "kernels/rowwise/team.h"

namespace yoke::rowwise {

struct Streams {
  Rows rows;
  int count = 0;
  int width = 0;  // Of each.

  YOKE_PORTABLE float* At(int row, int stream) const {
    return RowOf(rows, row) + int64_t{stream} * width;
  }
};

// What reading a row's streams leaves for writing them.
struct StreamFactors {
  float inverse_rms[kMaxResidualStreams];
  float output[kMaxResidualStreams];
  float mixing[kMaxResidualStreams][kMaxResidualStreams];  // [from][to]
};

// Gives each stream an RMS norm of its own.
struct NormStreams {
  static constexpr int kLanes = kBlockLanes;
  Streams streams;
  const float* weights = nullptr;
  float epsilon = 0;
  StreamFactors* factors = nullptr;
  Operand out;

  YOKE_PORTABLE int parts() const { return streams.count; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int stream) const {
    const float* values = streams.At(row.index, stream);
    const float scale = InverseRms(team, values, streams.width, epsilon);
    const int first = stream * streams.width;
    Fill(team, out, int64_t{row.index} * out.width + first, streams.width,
         [&](int i) { return values[i] * scale * weights[first + i]; });
    team.Once([&] { factors[row.index].inverse_rms[stream] = scale; });
  }
};

// Follows NormStreams. `out` is the mean of the normed streams, each value times sigmoid(its gate).
// A stream will gain 2 sigmoid(its injection / streams) times the block's output.
struct GateStreams {
  static constexpr int kLanes = kBlockLanes;
  Streams streams;
  const float* weights = nullptr;
  Rows gates;
  Rows injections;  // Null if the streams will not be written.
  StreamFactors* factors = nullptr;
  Rows out;

  YOKE_PORTABLE int parts() const { return PiecesOf(streams.width); }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int part) const {
    StreamFactors& own = factors[row.index];
    const float share = 1 / static_cast<float>(streams.count);
    EachInPiece(team, part, streams.width, [&](int i) {
      float sum = 0;
      YOKE_UNROLL
      for (int stream = 0; stream < kMaxResidualStreams; ++stream) {
        const int at = (stream < streams.count ? stream : 0) * streams.width + i;
        const float gated =
            Sigmoid(RowOf(gates, row.index)[at]) * weights[at] * RowOf(streams.rows, row.index)[at];
        if (stream < streams.count) sum += gated * own.inverse_rms[stream];
      }
      RowOf(out, row.index)[i] = sum * share;
    });
    if (part != 0 || injections.data == nullptr) return;
    team.Each(streams.count, [&](int stream) {
      own.output[stream] = 2 * Sigmoid(RowOf(injections, row.index)[stream] * share);
    });
  }
};

// Manifold-constrained hyper-connections (mHC). Each row of `mixes` has a number for each stream to
// weigh it in `out`. If `factors` is set, it also has one for each stream to weigh the block's
// output, and a matrix that mixes the streams, which Sinkhorn iterations make doubly stochastic.
// Each of the three has a scale, and each number a base. Without `mixes`, the bases are the
// weights.
struct WeighStreams {
  static constexpr int kLanes = kBlockLanes;
  Streams streams;
  Rows mixes;
  const float* scales = nullptr;
  const float* bases = nullptr;
  int sinkhorn_iterations = 0;
  float epsilon = 0;
  StreamFactors* factors = nullptr;
  Rows out;
  // Where the weights lag by one block: `out` is weighed by those `given`, and the row's own are
  // `passed` on. Either may be null.
  Rows given, passed;

  YOKE_PORTABLE int parts() const { return PiecesOf(streams.width) + (factors != nullptr ? 1 : 0); }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int part) const {
    if (part == PiecesOf(streams.width)) {
      team.Once([&] { FindFactors(row.index, factors[row.index]); });
      return;
    }
    float weights[kMaxResidualStreams];
    YOKE_UNROLL
    for (int stream = 0; stream < kMaxResidualStreams; ++stream) {
      weights[stream] = stream >= streams.count ? 0
                        : given.data != nullptr ? RowOf(given, row.index)[stream]
                                                : OwnWeight(row.index, stream);
    }
    if (part == 0 && passed.data != nullptr) {
      Fill(team, RowOf(passed, row.index), streams.count,
           [&](int stream) { return OwnWeight(row.index, stream); });
    }
    EachInPiece(team, part, streams.width, [&](int i) {
      float sum = 0;
      YOKE_UNROLL
      for (int stream = 0; stream < kMaxResidualStreams; ++stream) {
        sum += weights[stream] * streams.At(row.index, stream < streams.count ? stream : 0)[i];
      }
      RowOf(out, row.index)[i] = sum;
    });
  }

  YOKE_PORTABLE float OwnWeight(int row, int stream) const {
    return mixes.data != nullptr ? Sigmoid(Mix(row, 0, stream)) + epsilon : bases[stream];
  }

  YOKE_PORTABLE float Mix(int row, int kind, int index) const {
    index += kind * streams.count;
    return RowOf(mixes, row)[index] * scales[kind] + bases[index];
  }

  // Divides each row, or each column, by its sum. Streams that the model lacks stay zero.
  template <bool kColumns>
  YOKE_PORTABLE void SinkhornStep(float (&matrix)[kMaxResidualStreams][kMaxResidualStreams]) const {
    YOKE_UNROLL
    for (int i = 0; i < kMaxResidualStreams; ++i) {
      float sum = epsilon;
      YOKE_UNROLL
      for (int j = 0; j < kMaxResidualStreams; ++j) sum += kColumns ? matrix[j][i] : matrix[i][j];
      const float inverse = Reciprocal(sum);
      YOKE_UNROLL
      for (int j = 0; j < kMaxResidualStreams; ++j)
        (kColumns ? matrix[j][i] : matrix[i][j]) *= inverse;
    }
  }

  YOKE_PORTABLE void FindFactors(int row, StreamFactors& result) const {
    const int count = streams.count;
    StreamFactors found = {};
    YOKE_UNROLL
    for (int from = 0; from < kMaxResidualStreams; ++from) {
      if (from >= count) break;
      found.output[from] = 2 * Sigmoid(Mix(row, 1, from));
      float(&line)[kMaxResidualStreams] = found.mixing[from];
      float best = -1e30F;
      float total = 0;
      YOKE_UNROLL
      for (int to = 0; to < kMaxResidualStreams; ++to) {
        line[to] = to < count ? Mix(row, 2, from * count + to) : -1e30F;
        best = fmaxf(best, line[to]);
      }
      YOKE_UNROLL
      for (float& value : line) total += value = expf(value - best);
      YOKE_UNROLL
      for (int to = 0; to < kMaxResidualStreams; ++to)
        line[to] = to < count ? line[to] / total + epsilon : 0;
    }
    SinkhornStep<true>(found.mixing);
    for (int iteration = 1; iteration < sinkhorn_iterations; ++iteration) {
      SinkhornStep<false>(found.mixing);
      SinkhornStep<true>(found.mixing);
    }
    result = found;
  }
};

// Each stream becomes its factor times `output`, plus, with `keep`, itself or its mix of all.
struct WriteStreams {
  static constexpr int kLanes = kBlockLanes;
  Streams streams;
  Rows output;
  const StreamFactors* factors = nullptr;
  bool mixes = false;
  bool keep = true;

  YOKE_PORTABLE int parts() const { return PiecesOf(streams.width); }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int part) const {
    const StreamFactors own = factors[row.index];
    EachInPiece(team, part, streams.width, [&](int i) {
      const float value = RowOf(output, row.index)[i];
      float old[kMaxResidualStreams];
      YOKE_UNROLL
      for (int from = 0; from < kMaxResidualStreams; ++from) {
        old[from] = keep && from < streams.count ? streams.At(row.index, from)[i] : 0;
      }
      YOKE_UNROLL
      for (int to = 0; to < kMaxResidualStreams; ++to) {
        float mixed = 0;
        YOKE_UNROLL
        for (int from = 0; from < kMaxResidualStreams; ++from)
          mixed += own.mixing[from][to] * old[from];
        if (to >= streams.count) break;
        streams.At(row.index, to)[i] = (mixes ? mixed : old[to]) + own.output[to] * value;
      }
    });
  }
};

// With a = norm(key) . norm(stream) / sqrt(width), each stream gains u = sigmoid(a / sqrt(|a|))
// times the value. `normed` gets norm(u), unless it is null.
struct AddNgrams {
  static constexpr int kLanes = kBlockLanes;
  Streams streams;
  Rows keys_and_value;  // A key for each stream, and then one value.
  const float* key_norm = nullptr;
  const float* stream_norm = nullptr;
  const float* result_norm = nullptr;
  float epsilon = 0;
  Rows normed;

  YOKE_PORTABLE int parts() const { return streams.count; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int index) const {
    const int width = streams.width;
    const int first = index * width;
    float* stream = streams.At(row.index, index);
    const float* key = RowOf(keys_and_value, row.index) + first;
    const float* value = RowOf(keys_and_value, row.index) + streams.rows.width;
    const float product = team.Sum(width, [&](int i) {
      return key[i] * key_norm[first + i] * stream[i] * stream_norm[first + i];
    });
    const float match = product * InverseRms(team, key, width, epsilon) *
                        InverseRms(team, stream, width, epsilon) / sqrtf(static_cast<float>(width));
    const float gate = Sigmoid(copysignf(sqrtf(std::max(fabsf(match), 1e-6F)), match));
    Fill(team, stream, width, [&](int i) { return stream[i] + gate * value[i]; });
    if (normed.data == nullptr) return;
    const float squares = team.Sum(width, [&](int i) { return value[i] * value[i]; });
    const float scale = gate / sqrtf(gate * gate * squares / static_cast<float>(width) + epsilon);
    Fill(team, RowOf(normed, row.index) + first, width,
         [&](int i) { return value[i] * scale * result_norm[first + i]; });
  }
};

}  // namespace yoke::rowwise

namespace yoke {

// A gated hyper-connection: NormStreams, a low-rank projection with a SiLU that gives the gates,
// and GateStreams.
struct GatedStreams {
  rowwise::WriteStreams write;  // Comes first, if it has an output. It keeps, and does not mix.
  rowwise::Streams streams;
  const float* norm = nullptr;
  float epsilon = 0;
  int rank = 0;
  Matrix down;    // Its rows past `rank`, if any, give the injections,
  Matrix inject;  // or else this does, if it has rows.
  Matrix up;      // With zeros in its columns past `rank`.
  rowwise::StreamFactors* factors = nullptr;
  Rows out;
};

}  // namespace yoke

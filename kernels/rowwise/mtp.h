// The row op of an MTP head.
#pragma once

#include "kernels/rowwise/team.h"

namespace yoke::rowwise {

// Gives each residual stream an operand, one after another in memory: the norm of the row's
// embedding, and then that of the stream at the position before, or zeros at the first.
struct JoinWithPrevious {
  static constexpr int kLanes = kBlockLanes;
  Rows embeddings;
  const float* embedding_norm = nullptr;
  History streams;
  const float* stream_norms = nullptr;  // As wide as all streams.
  float epsilon = 0;
  Operand out;

  YOKE_PORTABLE int parts() const { return 2 * streams.width / embeddings.width; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int part) const {
    const int width = embeddings.width;
    const int stream = part / 2;
    const bool is_stream = part % 2 != 0;
    const int64_t first = (2 * (int64_t{stream} * row.rows + row.index) + part % 2) * width;
    if (is_stream && (row.place().slot < 0 || row.place().position == 0)) {
      return Fill(team, out, first, width, [](int /*index*/) { return 0.0F; });
    }
    const int column = stream * width;
    const float* values = is_stream ? streams.At(row, 1) + column : RowOf(embeddings, row.index);
    const float* weights = is_stream ? stream_norms + column : embedding_norm;
    const float scale = InverseRms(team, values, width, epsilon);
    Fill(team, out, first, width, [&](int i) { return values[i] * scale * weights[i]; });
  }
};

}  // namespace yoke::rowwise

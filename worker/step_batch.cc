#include "worker/step_batch.h"

#include "proto/step.pb.h"

namespace yoke {

void StepBatch::Arrange(const internal::Step& step) {
  single_rows = 0;
  int rows = 0;
  for (const internal::Chunk& chunk : step.chunks()) {
    single_rows += chunk.rows() == 1 ? 1 : 0;
    rows += chunk.rows();
  }
  places.resize(rows);
  runs.clear();
  marks.clear();
  images.clear();
  output_places.clear();
  output_rows.clear();

  int next_single_row = 0;
  int next_run_row = single_rows;
  for (const internal::Chunk& chunk : step.chunks()) {
    int& row = chunk.rows() == 1 ? next_single_row : next_run_row;
    if (chunk.rows() > 1) runs.push_back({row, chunk.rows(), {chunk.slot(), chunk.position()}});
    if (!chunk.images().empty()) images.push_back({&chunk, row});
    for (const internal::Mark& mark : chunk.marks()) {
      marks.push_back({row + mark.rows() - 1, mark.slot()});
    }
    for (int i = 0; i < chunk.rows(); ++i, ++row) {
      places[row] = {chunk.slot(), chunk.position() + i};
      if (i < chunk.rows() - chunk.outputs()) continue;
      output_places.push_back(places[row]);
      output_rows.push_back(row);
    }
  }
}

}  // namespace yoke

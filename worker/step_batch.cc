#include "worker/step_batch.h"

#include "proto/step.pb.h"

namespace yoke {

void StepBatch::Arrange(const internal::Step& step) {
  decode_rows = 0;
  int rows = 0;
  for (const internal::Chunk& chunk : step.chunks()) {
    decode_rows += chunk.rows() == 1 ? 1 : 0;
    rows += chunk.rows();
  }
  places.resize(rows);
  prefills.clear();
  checkpoints.clear();
  images.clear();
  output_places.clear();
  output_rows.clear();

  int next_single_row = 0;
  int next_run_row = decode_rows;
  for (const internal::Chunk& chunk : step.chunks()) {
    int& row = chunk.rows() == 1 ? next_single_row : next_run_row;
    if (chunk.rows() > 1) prefills.push_back({row, chunk.rows(), {chunk.slot(), chunk.position()}});
    if (!chunk.images().empty()) images.push_back({&chunk, row});
    for (const internal::Checkpoint& checkpoint : chunk.checkpoints()) {
      checkpoints.push_back({row + checkpoint.rows() - 1, checkpoint.slot()});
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

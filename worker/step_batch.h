// Flattens a step's chunks into one batch of rows: decode tokens first, then prefill chunks.
#pragma once

#include <vector>

#include "kernels/operands.h"

namespace yoke {

namespace internal {
class Chunk;
class Step;
}  // namespace internal

// In host memory. One is reused from step to step, so that steps allocate nothing.
struct StepBatch {
  struct ImageChunk {
    const internal::Chunk* chunk;
    int first_row;
  };

  // The step must outlive the use of `images`.
  void Arrange(const internal::Step& step);

  std::vector<RowPlace> places;  // By row.
  int decode_rows = 0;
  std::vector<PrefillChunk> prefills;
  std::vector<StateCheckpoint> checkpoints;
  std::vector<ImageChunk> images;
  // The rows that need logits, in the step's order.
  std::vector<RowPlace> output_places;
  std::vector<int32_t> output_rows;
};

}  // namespace yoke

// Ops::Select and Ops::AttendEntries, with the parts of CudaScratchLayout that they need.
#pragma once

#include "kernels/cuda/queue.h"
#include "kernels/entries.h"

namespace yoke::cuda {

struct SelectionRoom {
  int32_t* chosen = nullptr;
  float* scores = nullptr;
  int64_t score_count = 0;
  int most_entries = 0;
};

void Select(Queue& queue, const Batch& batch, const IndexSearch& search, const SelectionRoom& room);

void AttendEntries(Queue& queue, const Batch& batch, const EntryAttention& attention,
                   float* split_results);

}  // namespace yoke::cuda

// Ops::Recur for a run that is too short for tensor cores to pay, and may have a mark at each row.
#pragma once

#include <span>

#include "kernels/cuda/queue.h"
#include "kernels/rowwise/delta.h"

namespace yoke::cuda {

// `run` has at most kMostWindowRows rows, and `marks` are those within it.
void RecurOverShortRun(Queue& queue, const Batch& batch, const DeltaRule& rule, const Run& run,
                       std::span<const Mark> marks);

// For a batch that is a window.
void RecurOverWindow(Queue& queue, const Batch& batch, const DeltaRule& rule);

}  // namespace yoke::cuda

// Ops::Recur for the runs of a batch.
#pragma once

#include "kernels/cuda/queue.h"
#include "kernels/rowwise/delta.h"

namespace yoke::cuda {

// `room` is CudaScratchLayout::delta_chunks.
void RecurOverRuns(Queue& queue, const Batch& batch, const DeltaRule& rule, std::byte* room);

}  // namespace yoke::cuda

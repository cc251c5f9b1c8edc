// Ops::IndexerTopK and Ops::SparseAttention, with the parts of CudaScratchLayout that they need.
#pragma once

#include "kernels/cuda/launcher.h"
#include "kernels/sparse_attention.h"

namespace yoke::cuda {

struct IndexerScratch {
  int32_t* chosen = nullptr;
  float* scores = nullptr;
  int64_t score_count = 0;
  int most_entries = 0;
};

void IndexerTopK(Launcher& launcher, const Batch& batch, const IndexerProblem& indexer,
                 const IndexerScratch& scratch);

void SparseAttention(Launcher& launcher, const Batch& batch,
                     const SparseAttentionProblem& attention, float* split_results);

}  // namespace yoke::cuda

#include "common/cuda_scratch.h"

#include <algorithm>

#include "common/arithmetic.h"

namespace yoke {

CudaScratchLayout::CudaScratchLayout(const OpLimits& limits) {
  const auto take = [this](int64_t bytes) {
    const int64_t offset = total_bytes;
    total_bytes += RoundUp(bytes, kAlignmentBytes);
    return offset;
  };
  const int64_t rows = limits.rows;
  const int64_t pairs = rows * limits.experts_per_row;
  const int64_t sampled = limits.sampled_rows;

  normed = take(rows * limits.hidden * 2);
  attended = take(rows * limits.heads * limits.head_width * 2);
  gated = take(std::max(pairs * limits.expert_width, rows * limits.dense_width) * 2);
  expert_outputs = take(pairs * limits.hidden * 2);
  router_logits = take(rows * limits.experts * 4);
  choices = take(pairs * 8);
  expert_counts = take((limits.experts + int64_t{1}) * 4);
  expert_pairs = take(rows * limits.experts * 4);
  tiles = take((pairs / kMinTileRows + limits.experts) * 8);
  split_results = take(sampled * limits.heads * kMaxKvSplits * (limits.head_width + 4) * 4);
  split_counts = take(sampled * limits.heads * 4);
  occurrences = take(sampled * limits.vocabulary * 4);
  slices = take(sampled * DivideUp(limits.vocabulary, kSliceTokens) * kSliceSummaryBytes);
  mail = take(kMailboxBytes);
}

int64_t CudaScratchBytes(const OpLimits& limits) { return CudaScratchLayout(limits).total_bytes; }

}  // namespace yoke

#include "common/program/cuda_scratch.h"

#include <algorithm>
#include <utility>

#include "common/base/arithmetic.h"

namespace yoke {

OpLimits SideLimits(OpLimits limits) {
  limits.rows = std::exchange(limits.micro_batch_rows, 0);
  limits.sampled_rows = 1;
  limits.vocabulary = 0;
  return limits;
}

CudaScratchLayout::CudaScratchLayout(const OpLimits& limits) {
  const auto take = [this](int64_t bytes) {
    const int64_t offset = total_bytes;
    total_bytes += RoundUp(bytes, kAlignmentBytes);
    return offset;
  };
  const int64_t rows = limits.rows;
  const int64_t pairs = rows * limits.experts_per_row;
  const int64_t sampled = limits.sampled_rows;

  normed = take(rows * std::max(limits.hidden, limits.normed_width) * 2);
  attended = take(rows * std::max(limits.heads * limits.head_dim, limits.operand_width) * 2);
  gated = take(std::max(pairs * limits.expert_width, rows * limits.dense_width) * 2);
  expert_outputs = take(pairs * limits.hidden * 2);
  expert_exponents = take(pairs * limits.hidden / 4);
  router_logits = take(rows * limits.experts * 4);
  choices = take(pairs * 8);
  expert_counts = take((limits.experts + int64_t{1}) * 4);
  expert_pairs = take(rows * limits.experts * 4);
  tiles = take((pairs / kMinTileRows + limits.experts) * 8);
  split_results = take(sampled * limits.heads * kMaxKvSplits * (limits.head_dim + 4) * 4);
  split_counts = take(sampled * limits.heads * 4);
  occurrences = take(sampled * limits.vocabulary * 4);
  slices = take(sampled * DivideUp(limits.vocabulary, kSliceTokens) * kSliceSummaryBytes);
  miss_response = take(kMissChannelBytes);
  gathered = take(int64_t{kGatherSplits} * limits.sparse_heads * (limits.head_dim + 4) * 4);
  chosen = take(rows * limits.indexer_top_k * 4);
  // The scores of all of a prompt's rows would grow with the square of its length.
  constexpr int64_t kWaveRows = 256;
  index_score_count = std::max(sampled, std::min(rows, kWaveRows)) * limits.indexer_keys;
  index_scores = take(index_score_count * 4);
  delta_chunks = take(DivideUp(rows, kDeltaChunkRows) * limits.recurrent_heads *
                      (kDeltaChunkBytes + 2 * 2 * kDeltaChunkRows * limits.recurrent_head_dim));
  side = take(limits.micro_batch_rows > 0 ? CudaScratchBytes(SideLimits(limits)) : 0);
}

int64_t CudaScratchBytes(const OpLimits& limits) { return CudaScratchLayout(limits).total_bytes; }

}  // namespace yoke

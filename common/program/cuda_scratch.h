// Where each part of the CUDA back end's working memory lies. It is here, and not with the kernels,
// because the planner budgets its size.
#pragma once

#include <algorithm>

#include "common/program/packer.h"

namespace yoke {

// Decode attention splits a context (split-KV) into at most this many pieces.
inline constexpr int kMaxKvSplits = 64;
// Sampling summarises the logits in slices of this many tokens.
inline constexpr int kSliceTokens = 128;
inline constexpr int kSliceSummaryBytes = 32;
// The fewest rows in a tile of a grouped GEMM.
inline constexpr int kMinTileRows = 16;
// With few rows, SparseAttention cuts their lists of keys into this many pieces in all.
inline constexpr int kGatherSplits = 128;
// The indexer scores this many rows at a time, since all of a prompt's scores would grow with the
// square of its length.
inline constexpr int64_t kIndexerWaveRows = 256;
// GatedDeltaRule takes prompts in chunks of this many tokens, and keeps this much of each for a
// value head, beside its queries and keys in float16.
inline constexpr int kDeltaChunkRows = 16;
inline constexpr int kDeltaChunkBytes =
    2 * 2 * kDeltaChunkRows * kDeltaChunkRows + 2 * 4 * kDeltaChunkRows;

// Give the first member, and the others follow.
struct CudaScratchLayout {
  OpLimits limits;

  int64_t rows = limits.rows;
  int64_t pairs = rows * limits.experts_per_row;  // Of a row and one of its experts.
  int64_t decode_rows = limits.sampled_rows;
  int64_t partial_head_bytes = (limits.head_dim + 4) * kWordBytes;
  int64_t index_score_count =
      std::max(decode_rows, std::min(rows, kIndexerWaveRows)) * limits.indexer_keys;
  // A dense GEMM's split-K has room for twelve times the hidden state of one tile of rows.
  int64_t split_sum_count = 12 * std::min<int64_t>(rows, 128) * limits.hidden;

  // Offsets in bytes. The first four hold float16, and the fifth a scale for each four outputs.
  Packer memory;
  int64_t normed = memory.Take(rows * std::max(limits.hidden, limits.normed_width) * 2);
  int64_t attended =  // Or any NewOperand.
      memory.Take(rows * std::max(limits.heads * limits.head_dim, limits.operand_width) * 2);
  int64_t gated = memory.Take(std::max(pairs * limits.expert_width, rows* limits.dense_width) * 2);
  int64_t expert_outputs =  // Or the sums of split-K.
      memory.Take(std::max(pairs * limits.hidden * 2, split_sum_count* kWordBytes));
  int64_t expert_exponents = memory.Take(pairs * limits.hidden / 4);
  int64_t router_logits = memory.Take(rows * limits.experts * kWordBytes);
  int64_t choices = memory.Take(pairs * 2 * kWordBytes);  // An expert and its weight.
  int64_t expert_counts = memory.Take((limits.experts + 1) * kWordBytes);
  int64_t expert_pairs = memory.Take(limits.experts * rows * kWordBytes);
  // An expert and an offset in its pairs, for each tile of a grouped GEMM.
  int64_t tiles = memory.Take((pairs / kMinTileRows + limits.experts) * 2 * kWordBytes);
  int64_t split_results =
      memory.Take(decode_rows * limits.heads * kMaxKvSplits * partial_head_bytes);
  int64_t split_counts = memory.Take(decode_rows * limits.heads * kWordBytes);
  int64_t occurrences = memory.Take(decode_rows * limits.vocabulary * kWordBytes);
  int64_t slices =
      memory.Take(decode_rows * DivideUp(limits.vocabulary, kSliceTokens) * kSliceSummaryBytes);
  int64_t gathered = memory.Take(partial_head_bytes * kGatherSplits * limits.sparse_heads);
  int64_t chosen = memory.Take(rows * limits.indexer_top_k * kWordBytes);
  int64_t index_scores = memory.Take(index_score_count * kWordBytes);
  int64_t delta_chunks =
      memory.Take(DivideUp(rows, kDeltaChunkRows) * limits.recurrent_heads *
                  (kDeltaChunkBytes + 2 * 2 * kDeltaChunkRows * limits.recurrent_head_dim));
};

}  // namespace yoke

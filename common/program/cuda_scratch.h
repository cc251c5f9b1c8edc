// Where each part of the CUDA back end's working memory lies. It is here, and not with the kernels,
// because the planner budgets its size.
#pragma once

#include <cstdint>

#include "common/base/op_limits.h"

namespace yoke {

// Decode attention splits a context (split-KV) into at most this many pieces.
inline constexpr int kMaxKvSplits = 64;
// Sampling summarises the logits in slices of this many tokens.
inline constexpr int kSliceTokens = 128;
inline constexpr int kSliceSummaryBytes = 32;
// The fewest rows in a tile of a grouped GEMM.
inline constexpr int kMinTileRows = 16;

// SparseAttention cuts the lists of a batch's rows into this many pieces in all, if there are few
// rows.
inline constexpr int kGatherSplits = 128;
// GatedDeltaRule takes prompts in chunks of this many tokens, and keeps this much of each for a
// value head.
inline constexpr int kDeltaChunkRows = 16;
inline constexpr int kDeltaChunkBytes =
    2 * 2 * kDeltaChunkRows * kDeltaChunkRows + 2 * 4 * kDeltaChunkRows;

// The second compute stream runs a micro-batch through the layers, and samples nothing.
OpLimits SideLimits(OpLimits limits);

// Offsets in bytes. A pair is one row with one of its experts.
struct CudaScratchLayout {
  explicit CudaScratchLayout(const OpLimits& limits);

  int64_t normed;            // float16 [rows][hidden]
  int64_t attended;          // float16 [rows][heads][head_dim], or any other operand
  int64_t gated;             // float16 [pairs][expert width], or [rows][dense width]
  int64_t expert_outputs;    // float16 [pairs][hidden]
  int64_t expert_exponents;  // uint8 [pairs][hidden / 4], which scale those.
  int64_t router_logits;     // float32 [rows][experts]
  int64_t choices;           // An expert and its weight, for each pair.
  int64_t expert_counts;     // int32 [experts + 1]
  int64_t expert_pairs;      // int32 [experts][rows]
  int64_t tiles;             // An expert and an offset in its pairs, for each tile.
  int64_t split_results;     // float32 [decode rows][heads][splits][head_dim + 4]
  int64_t split_counts;      // int32 [decode rows][heads]
  int64_t occurrences;       // int32 [sampled rows][vocabulary]
  int64_t slices;            // A summary for each slice of each sampled row.
  int64_t miss_response;     // The device's copy of the last miss response.
  int64_t gathered;          // float32 [rows * splits][heads][head_dim + 4]
  int64_t chosen;            // int32 [rows][indexer top-k]
  int64_t index_scores;      // float32 [index_score_count], for a wave of rows.
  int64_t delta_chunks;  // For each chunk and value head, the above, and float16 queries and keys.
  int64_t side;          // All of these again for the second compute stream, by SideLimits.
  int64_t index_score_count;
  int64_t total_bytes = 0;
};

}  // namespace yoke

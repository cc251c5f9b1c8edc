// How the CPU back end divides its working memory.
#pragma once

#include <algorithm>

#include "common/program/packer.h"

namespace yoke::cpu {

// Quantised activations come in spans of this many values, in this many bytes.
inline constexpr int kSpanWeights = 256;
inline constexpr int kSpanBytes = 384;

// Rows of a matrix that a thread unpacks at a time.
inline constexpr int kTileOutputs = 4;

// Threads share the context of a decode row in up to kMaxSplits parts, while a batch has at most
// kMaxSplitRows rows. Each part leaves kPartialBytes for each head.
inline constexpr int kMaxSplits = 16;
inline constexpr int kMaxSplitRows = 8;
inline constexpr int kPartialBytes = 576;

// The most bytes of an entry in a list of choices, bundles or stretches.
inline constexpr int kEntryBytes = 12;

// The bytes that sampling a row needs for each token of the vocabulary.
inline constexpr int kSamplerTokenBytes = 20;

// Give the first two members, and the others follow.
struct ScratchLayout {
  OpLimits limits;
  int threads = 0;

  int64_t rows = limits.rows;
  int64_t pairs = rows * limits.experts_per_row;  // Of a row and one of its experts.
  int normed_width = std::max(limits.hidden, limits.normed_width);
  int attended_width = std::max(limits.heads * limits.head_dim, limits.operand_width);
  int dense_input = std::max({normed_width, attended_width, limits.dense_width});
  int64_t ranking_bytes = limits.indexer_keys * int64_t{sizeof(uint64_t)};
  int64_t tile_bytes =
      kTileOutputs * kWordBytes * RoundUp(std::max(dense_input, limits.expert_width), kSpanWeights);
  int64_t sampler_bytes = RoundUp(int64_t{limits.vocabulary} * kSamplerTokenBytes, kAlignmentBytes);
  int sampler_count = std::min(threads, limits.sampled_rows);

  // Offsets in bytes. First the inputs of GEMMs: after a norm, routing, attention and SwiGLU.
  Packer memory;
  int64_t normed = memory.Take(rows * normed_width * kWordBytes);
  int64_t routed = memory.Take(limits.experts > 0 ? rows * limits.hidden * kWordBytes : 0);
  int64_t attended = memory.Take(rows * attended_width * kWordBytes);  // Or any NewOperand.
  int64_t gated =
      memory.Take(std::max(rows * limits.dense_width, pairs* limits.expert_width) * kWordBytes);
  int64_t quantised =  // The input of the running GEMM.
      memory.Take(kSpanBytes * std::max(rows * DivideUp(dense_input, kSpanWeights),
                                        pairs* DivideUp(limits.expert_width, kSpanWeights)));
  int64_t router_logits = memory.Take(rows * limits.experts * kWordBytes);
  int64_t choices = memory.Take(pairs * kEntryBytes);         // Experts, by row.
  int64_t sorted_choices = memory.Take(pairs * kEntryBytes);  // Rows, by expert.
  int64_t bundles = memory.Take(pairs * kEntryBytes);
  int64_t stretches = memory.Take(rows * kEntryBytes);
  int64_t partials = memory.Take(std::min<int64_t>(rows, kMaxSplitRows) * limits.heads *
                                 kMaxSplits * kPartialBytes);
  int64_t chosen = memory.Take(rows * limits.indexer_top_k * kWordBytes);  // By IndexerTopK.
  int64_t rankings = memory.Take(threads * ranking_bytes);
  int64_t tiles = memory.Take(threads * tile_bytes);
  int64_t samplers = memory.Take(sampler_count * sampler_bytes);
};

}  // namespace yoke::cpu

// How the CPU back end divides its working memory.
#pragma once

#include <cstdint>

#include "common/base/op_limits.h"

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

// Offsets in bytes, each a multiple of kAlignmentBytes.
struct ScratchLayout {
  int64_t normed = 0;     // The input of NormGemm and GateUpGemm.
  int64_t routed = 0;     // The input of the experts.
  int64_t attended = 0;   // The operand of FusedAttention and NewOperand.
  int64_t gated = 0;      // The operand of GateUpGemm and MoeGateUp.
  int64_t quantised = 0;  // The input of the running GEMM.
  int64_t router_logits = 0;
  int64_t choices = 0;         // Experts, by row.
  int64_t sorted_choices = 0;  // Rows, by expert.
  int64_t bundles = 0;
  int64_t stretches = 0;
  int64_t partials = 0;
  int64_t chosen = 0;    // The result of IndexerTopK.
  int64_t rankings = 0;  // Its `ranking_bytes` for each thread.
  int64_t ranking_bytes = 0;
  int64_t tiles = 0;  // One of `tile_bytes` for each thread.
  int64_t tile_bytes = 0;
  int64_t samplers = 0;  // `sampler_count` of `sampler_bytes`.
  int64_t sampler_bytes = 0;
  int sampler_count = 0;
  int64_t total_bytes = 0;
};

ScratchLayout LayOutScratch(const OpLimits& limits, int threads);

}  // namespace yoke::cpu

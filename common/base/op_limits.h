// The largest problems that a rank gives its kernels. The planner and the back ends both derive
// the working memory from these, so a plan's budget and the allocation cannot disagree.
#pragma once

#include <cstdint>

namespace yoke {

// Tokens in a page of KV.
inline constexpr int kPageTokens = 64;

// Every allocation and every loaded matrix starts at a multiple of this.
inline constexpr int64_t kAlignmentBytes = 256;

// What the kernels are built for. Models beyond these are refused when they are opened.
inline constexpr int kHeadDims[] = {64, 128};  // Of FusedAttention, GatedDeltaRule and the indexer.
inline constexpr int kSparseHeadDims[] = {64, 128, 256, 512};  // Of SparseAttention.
inline constexpr int kMaxResidualStreams = 4;                  // Of hyper-connections.
inline constexpr int kMaxTaps = 8;                             // Of a convolution.
inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxExpertsPerRow = 16;
inline constexpr int kMaxTopLogprobs = 20;
inline constexpr int kMaxLogitBiases = 1024;  // Of one sequence.

// A batch of more rows than this can run a layer's experts in several waves, each a range of ids.
inline constexpr int kMostRowsWithoutWaves = 4;

// How paged keys and values are stored. In 8 bits, each group has a float16 scale.
enum class KvType : uint8_t { kF16, kInt8 };
inline constexpr int kKvGroupValues = 32;

// Of `count` vectors of `width` values: all of their values, and then all of their scales.
constexpr int64_t KvBytes(KvType type, int64_t count, int width) {
  const int64_t values = count * width;
  return type == KvType::kF16 ? 2 * values : (values + values / kKvGroupValues * 2 + 15) / 16 * 16;
}

// How many compressed KV entries fit in a page, if each stands for `ratio` tokens.
constexpr int PageEntries(int ratio) { return (kPageTokens + ratio - 1) / ratio; }

// The most stop tokens that the device checks for a slot.
inline constexpr int kMaxHaltingTokens = 7;
// The most checkpoints of recurrent state that a step saves, and the most of those in prompts.
inline constexpr int kMaxStepCheckpoints = 7;
inline constexpr int kMaxPromptCheckpoints = 4;

// A verify batch is a sequence's last token and its draft tokens, with a checkpoint after each row
// but the last.
inline constexpr int kMaxVerifyRows = kMaxStepCheckpoints + 1;
// A step may verify several sequences' drafts, which together have no more tokens than one could.
inline constexpr int kMaxDraftSequences = 4;
inline constexpr int kMaxVerifyStepRows = kMaxStepCheckpoints + kMaxDraftSequences;

// The most tokens that an MTP head drafts for each of so many sequences.
constexpr int MaxMtpDepth(int sequences) { return (kMaxStepCheckpoints - 1) / sequences + 1; }

// A back end's compute streams. An exchange in one can overlap the kernels of the other.
inline constexpr int kComputeStreams = 2;

// Each field is the maximum over the rank's shards of all layers.
struct OpLimits {
  int rows = 0;          // Tokens in a step.
  int sampled_rows = 0;  // Rows in one call of Sample, and decode rows in a batch.
  int hidden = 0;
  int heads = 0;
  int head_dim = 0;
  int dense_width = 0;
  int experts = 0;  // Of the whole layer.
  int experts_per_row = 0;
  int expert_width = 0;
  int vocabulary = 0;  // Of the whole model, or 0 on a rank with no shard of the head.

  int normed_width = 0;     // Of NormGemm's input, where that is wider than `hidden`.
  int operand_width = 0;    // Of all that NewOperand gives for one row.
  int sparse_heads = 0;     // Of SparseAttention, `head_dim` wide.
  int indexer_keys = 0;     // That IndexerTopK chooses among,
  int indexer_top_k = 0;    // and how many it chooses.
  int recurrent_heads = 0;  // The value heads of GatedDeltaRule.
  int recurrent_head_dim = 0;
};

// The working memory that each back end allocates in Backend::Reserve.
int64_t CpuScratchBytes(const OpLimits& limits, int threads);
int64_t CudaScratchBytes(const OpLimits& limits);

}  // namespace yoke

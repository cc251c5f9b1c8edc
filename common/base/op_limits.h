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
inline constexpr int kHeadWidths[] = {64, 128};                // Of Ops::Attend, Recur and Select.
inline constexpr int kGatheredWidths[] = {64, 128, 256, 512};  // Of Ops::AttendEntries.
inline constexpr int kMaxStreams = 4;
inline constexpr int kMaxTaps = 8;  // Of a convolution.
inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxExpertsPerRow = 16;
inline constexpr int kMaxTopLogprobs = 20;
inline constexpr int kMaxLogitBiases = 1024;  // Of one sequence.

// A batch of more rows than this can take a layer's experts in several waves.
inline constexpr int kMostRowsWithoutWaves = 4;

// How paged keys and values are stored. In 8 bits, each group has a float16 scale.
enum class KvType : uint8_t { kF16, kInt8 };
inline constexpr int kKvGroupValues = 32;

// Of `count` vectors of `width` values: all of their values, and then all of their scales.
constexpr int64_t KvBytes(KvType type, int64_t count, int width) {
  const int64_t values = count * width;
  return type == KvType::kF16 ? 2 * values : (values + values / kKvGroupValues * 2 + 15) / 16 * 16;
}

// The room that a page has for entries that each stand for `ratio` tokens.
constexpr int PageEntries(int ratio) { return (kPageTokens + ratio - 1) / ratio; }

// The most tokens at which a slot can halt, and the most marks in a step. See kernels/operands.h.
inline constexpr int kMaxHaltingTokens = 7;
inline constexpr int kMaxMarks = 7;
inline constexpr int kMaxPromptMarks = 4;

// A window is a sequence's last token and a draft, with a mark after each row but the last.
inline constexpr int kMostWindowRows = kMaxMarks + 1;

// A back end's queues. The halves of a window can run side by side in them.
inline constexpr int kQueues = 2;

// Room for the Mailbox of kernels/mailbox.h, or for a device's copy of one.
inline constexpr int64_t kMailboxBytes = 16384;

// Each field is the maximum over the rank's layers, of the rank's share.
struct OpLimits {
  int rows = 0;          // Tokens in a step.
  int sampled_rows = 0;  // Rows in one call of Sample, and single rows in a batch.
  int hidden = 0;
  int heads = 0;
  int head_width = 0;
  int dense_width = 0;
  int experts = 0;  // Of the whole layer.
  int experts_per_row = 0;
  int expert_width = 0;
  int vocabulary = 0;  // Of the whole model, or 0 on a rank with no share of the head.

  int normed_width = 0;     // Of the input of Project, where that is wider than `hidden`.
  int operand_width = 0;    // Of all that NewOperand gives for one row.
  int gathering_heads = 0;  // Of AttendEntries, `head_width` wide.
  int index_entries = 0;    // That Select chooses among,
  int chosen_entries = 0;   // and how many it chooses.
  int recurrent_heads = 0;  // The value heads of Recur,
  int recurrent_width = 0;  // and their width.
  int side_rows = 0;        // Of a window in the second queue, or 0 if that is not used.
};

// The working memory that each back end allocates in Backend::Reserve.
int64_t CpuScratchBytes(const OpLimits& limits, int threads);
int64_t CudaScratchBytes(const OpLimits& limits);

}  // namespace yoke

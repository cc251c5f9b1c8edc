// A rank's programs, and where everything lies in its memory. The planner reads the sizes and the
// worker allocates by the same layout, so the two cannot disagree.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "common/model/decoder.h"

namespace yoke {

// The most steps that a rank holds between receiving and reporting them.
inline constexpr int kStepsInFlight = 4;

// Of the n-gram table's rows, a rank keeps at most this much in RAM.
inline constexpr int64_t kRowCacheBytes = 64 * kMib;

// The sizes of Choice, RowPlace, Sampling, LogitBias, Halts and SampledToken in kernels/.
inline constexpr int64_t kChoiceBytes = 8;
inline constexpr int64_t kRowPlaceBytes = 8;
inline constexpr int64_t kSamplingBytes = 72;
inline constexpr int64_t kLogitBiasBytes = 8;
inline constexpr int64_t kHaltsBytes = 4 * (kMaxHaltingTokens + int64_t{1});
inline constexpr int64_t kSampledTokenBytes = 8 + 8 * kMaxTopLogprobs;

// The floats that a pass has for each of its rows.
struct PassWidths {
  int residual = 0;
  int working = 0;
  int carried = 0;
  int looked_up = 0;  // What the host supplies.
};

// In the layouts that follow, give the members before `memory`. The others follow from them.

struct PassLayout {
  PassWidths widths;
  int rows = 0;

  Packer memory;
  int64_t residual = memory.Take(kWordBytes * rows * widths.residual);
  int64_t working = memory.Take(kWordBytes * rows * widths.working);
  int64_t carried = memory.Take(kWordBytes * rows * widths.carried);
  int64_t looked_up = memory.Take(kWordBytes * rows * widths.looked_up);
};

// A step's activations.
struct ActivationsLayout {
  PassLayout pass;  // For the rank's own rows, at the start.
  OpLimits limits;
  int step_rows = 0;
  int64_t draft_state_bytes = 0;

  Packer memory = pass.memory;
  int64_t picked = memory.Take(kWordBytes * limits.sampled_rows * pass.widths.residual);
  int64_t logits = memory.Take(kWordBytes * limits.sampled_rows * limits.vocabulary);
  int64_t places = memory.Take(kRowPlaceBytes * step_rows);
  int64_t verify_checkpoints = memory.Take(kWordBytes * kMaxVerifyRows);  // Their slots.
  int64_t output_places = memory.Take(kRowPlaceBytes * step_rows);
  int64_t output_rows = memory.Take(kWordBytes * step_rows);
  int64_t sampled = memory.Take(kSampledTokenBytes * step_rows);
  int64_t lookup_state = memory.Take(pass.widths.looked_up > 0 ? kAlignmentBytes : 0);
  int64_t kept_states = memory.Take(kMaxDraftSequences * draft_state_bytes);  // While drafting.
  int64_t bytes = memory.bytes();
};

// The tables that have a row for each slot.
struct SequencesLayout {
  int slots = 0;
  int context = 0;
  int vocabulary = 0;  // 0 on a rank that cannot sample.
  bool has_images = false;

  Packer memory;
  int tokens_per_slot = context + 1;  // The token drawn after a full context is stored too.
  int pages_per_slot = DivideUp(context, kPageTokens);
  int mask_words = DivideUp(vocabulary, 32);
  int biases_per_slot = vocabulary > 0 ? kMaxLogitBiases : 0;
  int64_t tokens = memory.Take(kWordBytes * slots * tokens_per_slot);
  int64_t pages = memory.Take(kWordBytes * slots * pages_per_slot);
  int64_t sampling = memory.Take(kSamplingBytes * slots);
  int mask_count = slots + kMaxVerifyStepRows;  // Each slot's, and then the verify batches'.
  int64_t masks = memory.Take(kWordBytes * mask_count * mask_words);
  int64_t biases = memory.Take(kLogitBiasBytes * slots * biases_per_slot);
  int64_t halts = memory.Take(kHaltsBytes * slots);
  int64_t images = memory.Take(has_images ? kImageSpansBytes * slots : 0);
  int64_t bytes = memory.bytes();
};

// Host memory for one step in flight: what it uploads, then what it samples.
struct StagingLayout {
  int64_t upload_bytes = 0;
  int64_t bytes = 0;
};

struct RankLayout {
  Program forward;                        // From tokens to the last layer's output.
  std::optional<Program> shared_forward;  // The same on the shared prompt path, if the plan has it.
  Program head;                           // From there to sampled tokens.
  std::optional<DraftPrograms> draft;     // On the rank that samples.

  OpLimits limits;  // Their rows are the rank's own: a larger step needs a LoanLayout.
  int threads = 0;  // Of a CPU rank.
  PassWidths widths;
  WeightsLayout weights;  // Of all programs.
  ActivationsLayout activations;
  SequencesLayout sequences;
  StagingLayout staging;
  std::optional<VisionLayout> vision;  // On the rank that embeds the images' placeholder.
  int64_t page_bytes = 0;  // kPageTokens tokens in all layers; 0 if the rank has no heads.
  KvType kv_type = KvType::kF16;
  std::vector<KeptTensor> kept;  // What pages and states consist of.
  int64_t state_bytes = 0;       // Of one slot.
  int state_slots = 0;           // The plan's, and then those for checkpoints.
  // Activations, tables, state, the encoder's and the back end's own, and staging on a CPU rank.
  int64_t working_bytes = 0;
  int64_t lookup_bytes = 0;  // In RAM: the n-gram table's row cache, and a step's rows.
};

// Offsets in the memory that a step of many rows borrows from the expert cache.
struct LoanLayout {
  OpLimits limits;
  PassLayout pass;
  int64_t scratch = 0;
  int64_t bytes = 0;  // 0 if the rank's own memory is enough.
};

// The slots for checkpoints, which follow the plan's.
int SpareSlots(const v1::Plan& plan);

LoanLayout LayOutLoan(const RankLayout& layout, int rows);

// Reads `context`, `parallel`, `step_rows`, `own_rows`, `kv_int8`, `exact`, `speculate`,
// `draft_head` and `image_tokens` of `plan`, all ranks' ranges, which must give every weight an
// owner, and this rank's `gpu`, `cpus` (a thread for each; one if there are none) and kind of
// tiers. Fails, with the numbers, on what CheckRanges refuses, or unless 1 <= parallel <= step_rows
// and 1 <= context.
absl::StatusOr<RankLayout> LayOutRank(const ModelSpec& model, const v1::Plan& plan, int rank);

// Brings a layout up to date with a plan whose context, rows or slots have changed. It keeps the
// programs, and so takes far less time.
void ResizeRank(const ModelSpec& model, const v1::Plan& plan, int rank, RankLayout& layout);

}  // namespace yoke

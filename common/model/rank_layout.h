// A rank's programs, and where everything lies in its memory. The planner reads the sizes and the
// worker allocates by the same layout, so the two cannot disagree.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "common/base/op_limits.h"
#include "common/base/status.h"
#include "common/model/decoder.h"
#include "common/model/vision_layout.h"

namespace yoke {

namespace v1 {
class Plan;
class RankPlan;
}  // namespace v1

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
  int looked_up = 0;  // What the host supplies.
};

// Their offsets.
struct PassLayout {
  int64_t residual = 0;
  int64_t working = 0;
  int64_t looked_up = 0;
};

// Offsets in the allocation of a step's activations.
struct ActivationsLayout {
  PassLayout pass;                 // For the rank's own rows.
  int64_t picked = 0;              // [sampled_rows] residuals
  int64_t logits = 0;              // [sampled_rows, vocabulary]
  int64_t places = 0;              // [rows] RowPlace
  int64_t verify_checkpoints = 0;  // [kMaxVerifyRows] slots
  int64_t output_places = 0;       // [rows] RowPlace
  int64_t output_rows = 0;         // [rows] int32
  int64_t sampled = 0;             // [rows] SampledToken
  int64_t kept_state = 0;          // A draft head's, while it drafts.
  int64_t bytes = 0;
};

// Offsets in the allocation of the tables that have a row for each slot.
struct SequencesLayout {
  int tokens_per_slot = 0;
  int pages_per_slot = 0;
  int mask_words = 0;
  int biases_per_slot = 0;
  int64_t tokens = 0;
  int64_t pages = 0;
  int64_t sampling = 0;
  int64_t masks = 0;
  int64_t biases = 0;
  int64_t halts = 0;
  bool has_images = false;
  int64_t images = 0;
  int64_t bytes = 0;
};

// Host memory for one step in flight: what it uploads, then what it samples.
struct StagingLayout {
  int64_t upload_bytes = 0;
  int64_t bytes = 0;
};

struct RankLayout {
  Program forward;                        // From tokens to the last layer's output.
  std::optional<Program> shared_forward;  // The same on the shared prompt path, if the plan has it.
  Program head;                           // From there to the rank's logits.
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
  int64_t state_bytes = 0;  // Of one slot.
  int state_slots = 0;      // The plan's, and then those for checkpoints.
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

#include "common/architectures/rank_layout.h"

#include <algorithm>

#include "common/affinity.h"
#include "common/architectures/packer.h"
#include "common/architectures/shares.h"
#include "common/arithmetic.h"
#include "common/files/errors.h"
#include "proto/plan.pb.h"

namespace yoke {
namespace {

constexpr int64_t kWordBytes = 4;  // Of a float or an int32_t.

// Pages and states are page-locked one by one when they are parked.
constexpr int64_t kLockedBytes = 4096;

// Scoring a prompt reads the whole head once for each group of this many rows.
constexpr int kLeastSampledRows = 16;

// Small enough that sizes cannot overflow.
constexpr int kMaxStepRows = 1 << 16;
constexpr int kMaxContext = 1 << 25;

absl::Status CheckRange(const v1::Range& range, int whole, int cut, const char* what) {
  if (range.begin() < 0 || range.begin() > range.end() || range.end() > whole) {
    return Invalid("%s %d to %d do not lie within 0 to %d", what, range.begin(), range.end(),
                   whole);
  }
  if (range.begin() % cut != 0 || range.end() % cut != 0) {
    return Invalid("%s %d to %d are not cut at multiples of %d", what, range.begin(), range.end(),
                   cut);
  }
  return absl::OkStatus();
}

absl::Status CheckShare(const ModelSpec& model, int layer, const v1::LayerShare& share) {
  const LayerCuts cuts = LegalCuts(model, layer);
  RETURN_IF_ERROR(CheckRange(share.heads(), model.HeadsOf(layer), cuts.heads, "heads"));
  RETURN_IF_ERROR(
      CheckRange(share.dense_columns(), model.dense_width, cuts.dense_columns, "dense columns"));
  RETURN_IF_ERROR(CheckRange(share.experts(), model.experts, 1, "experts"));
  RETURN_IF_ERROR(CheckRange(share.shared_experts(), model.experts, 1, "shared experts"));
  return CheckRange(share.expert_columns(), model.expert_width, cuts.expert_columns,
                    "expert columns");
}

absl::Status CheckRank(const ModelSpec& model, const v1::Plan& plan, const v1::RankPlan& rank) {
  if (plan.parallel() < 1 || plan.parallel() > plan.step_rows() ||
      plan.step_rows() > kMaxStepRows) {
    return Invalid("a plan needs 1 <= parallel <= step_rows <= %d, but has %d and %d", kMaxStepRows,
                   plan.parallel(), plan.step_rows());
  }
  if (rank.tiers().has_cache() &&
      (plan.own_rows() < plan.parallel() || plan.own_rows() > plan.step_rows())) {
    return Invalid("an expert cache needs parallel <= own_rows <= step_rows, but has %d, %d and %d",
                   plan.parallel(), plan.own_rows(), plan.step_rows());
  }
  if (plan.context() < 1 || plan.context() > kMaxContext) {
    return Invalid("a context of %d tokens is outside 1 to %d", plan.context(), kMaxContext);
  }
  if (rank.layers_size() != std::ssize(model.layers)) {
    return Invalid("the plan has %d layers, but the model has %d", rank.layers_size(),
                   model.layers.size());
  }
  for (int layer = 0; layer < rank.layers_size(); ++layer) {
    const absl::Status status = CheckShare(model, layer, rank.layers(layer));
    if (!status.ok()) return Invalid("in layer %d of the plan, %s", layer, status.message());
  }
  RETURN_IF_ERROR(CheckRange(rank.vocabulary(), model.vocabulary, 1, "vocabulary rows"));
  return CheckRange(EmbeddingRows(rank), model.vocabulary, 1, "embedding rows");
}

WeightsLayout PlaceWeights(const ModelSpec& model, const v1::RankPlan& rank, SharePlacer& placer) {
  WeightsLayout layout{.embedding_rows = ToInterval(EmbeddingRows(rank)),
                       .vocabulary = ToInterval(rank.vocabulary())};
  const bool is_tied = model.head.empty();
  const bool serves_as_head = is_tied && layout.embedding_rows == layout.vocabulary;
  // A step reads only a few of its rows, so experts make better use of the VRAM.
  layout.is_embedding_on_host = rank.tiers().has_cache() && !serves_as_head;
  const Window embedding = model.embedding.CutRows(layout.embedding_rows);
  layout.embedding = layout.is_embedding_on_host ? Placed{embedding} : placer.Matrix(embedding);
  if (!layout.vocabulary.empty()) {
    layout.final_streams = placer.Streams(model.final_streams);
    layout.final_norm = placer.Floats(model.final_norm);
    if (!serves_as_head) {
      const Window& head = is_tied ? model.embedding : model.head;
      layout.head = placer.Matrix(head.CutRows(layout.vocabulary));
    }
  }
  layout.frequencies_offset_bytes = placer.Bytes(std::ssize(model.rope.frequencies) * kWordBytes);
  layout.compressed_frequencies_offset_bytes =
      placer.Bytes(std::ssize(model.compressed.rope.frequencies) * kWordBytes);
  layout.layers.reserve(rank.layers_size());
  for (int layer = 0; layer < rank.layers_size(); ++layer) {
    layout.layers.push_back(
        placer.Layer(model.layers[layer], rank.layers(layer), rank.has_tiers()));
  }
  layout.bytes = placer.weight_bytes();
  return layout;
}

// Completes the limits that the shares have set.
OpLimits LimitsOf(const ModelSpec& model, const v1::Plan& plan, const v1::RankPlan& rank,
                  OpLimits limits) {
  limits.rows = rank.tiers().has_cache() ? plan.own_rows() : plan.step_rows();
  limits.sampled_rows = std::clamp(kLeastSampledRows, plan.parallel(), limits.rows);
  limits.hidden = model.hidden;
  limits.head_width = model.head_width;
  limits.experts = model.experts;
  limits.experts_per_row = model.experts_per_row;
  limits.vocabulary = ToInterval(rank.vocabulary()).empty() ? 0 : model.vocabulary;
  return limits;
}

int LookedUpWidth(const WeightsLayout& weights) {
  int width = 0;
  for (const LayerLayout& layer : weights.layers) width += layer.ngrams.key.source.columns;
  return width;
}

PassLayout PlacePass(const PassWidths& widths, int rows, Packer& memory) {
  return {memory.Take(kWordBytes * rows * widths.residual),
          memory.Take(kWordBytes * rows * widths.working),
          memory.Take(kWordBytes * rows * widths.looked_up)};
}

ActivationsLayout PlaceActivations(const OpLimits& limits, const PassWidths& widths,
                                   int step_rows) {
  Packer memory;
  return {.pass = PlacePass(widths, limits.rows, memory),
          .picked = memory.Take(kWordBytes * limits.sampled_rows * widths.residual),
          .logits = memory.Take(kWordBytes * limits.sampled_rows * limits.vocabulary),
          .places = memory.Take(kRowPlaceBytes * step_rows),
          .output_places = memory.Take(kRowPlaceBytes * step_rows),
          .output_rows = memory.Take(kWordBytes * step_rows),
          .sampled = memory.Take(kSampledTokenBytes * step_rows),
          .bytes = memory.bytes()};
}

SequencesLayout PlaceSequences(const v1::Plan& plan, const OpLimits& limits) {
  // The token drawn after a full context is stored too.
  const int tokens = plan.context() + 1;
  const int pages = DivideUp(plan.context(), kPageTokens);
  const int mask_words = DivideUp(limits.vocabulary, 32);
  Packer memory;
  return {.tokens_per_slot = tokens,
          .pages_per_slot = pages,
          .mask_words = mask_words,
          .tokens = memory.Take(kWordBytes * plan.parallel() * tokens),
          .pages = memory.Take(kWordBytes * plan.parallel() * pages),
          .sampling = memory.Take(kSamplingBytes * plan.parallel()),
          .masks = memory.Take(kWordBytes * plan.parallel() * mask_words),
          .halts = memory.Take(kHaltsBytes * plan.parallel()),
          .bytes = memory.bytes()};
}

// Has room for a step's rows and one prompt of full length. Uploads beyond that wait for the queue.
StagingLayout PlaceStaging(const v1::Plan& plan, const RankLayout& layout) {
  const SequencesLayout& sequences = layout.sequences;
  Packer memory;
  memory.Take((kHaltsBytes + kWordBytes * layout.widths.looked_up) * plan.parallel());
  memory.Take((2 * kRowPlaceBytes + kWordBytes) * plan.step_rows());
  memory.Take(kWordBytes * (sequences.tokens_per_slot + sequences.pages_per_slot));
  memory.Take((kSamplingBytes + (2 + sequences.mask_words) * kWordBytes) * plan.parallel());
  return {.upload_bytes = memory.Take(kSampledTokenBytes * plan.step_rows()),
          .bytes = memory.bytes()};
}

absl::StatusOr<int> CountThreads(const v1::RankPlan& rank) {
  if (rank.gpu() >= 0) return 0;
  if (rank.cpus().empty()) return 1;
  ASSIGN_OR_RETURN(const std::vector<int> cpus, ParseCpuList(rank.cpus()));
  return static_cast<int>(cpus.size());
}

int64_t ScratchBytes(const OpLimits& limits, int threads) {
  return threads > 0 ? CpuScratchBytes(limits, threads) : CudaScratchBytes(limits);
}

}  // namespace

int64_t WeightsLayout::ExpertBytes() const {
  int64_t sum = 0;
  for (const LayerLayout& layer : layers) {
    sum += layer.experts.slot_bytes * layer.experts.experts.size();
  }
  return sum;
}

LoanLayout LayOutLoan(const RankLayout& layout, int rows) {
  if (rows <= layout.limits.rows) return {layout.limits};
  OpLimits limits = layout.limits;
  limits.rows = rows;
  Packer memory;
  return {.limits = limits,
          .pass = PlacePass(layout.widths, rows, memory),
          .scratch = memory.Take(ScratchBytes(limits, layout.threads)),
          .bytes = memory.bytes()};
}

absl::StatusOr<RankLayout> LayOutRank(const ModelSpec& model, const v1::Plan& plan,
                                      const v1::RankPlan& rank) {
  RETURN_IF_ERROR(CheckRank(model, plan, rank));
  const KvType kv_type = plan.kv_int8() ? KvType::kInt8 : KvType::kF16;
  SharePlacer placer(model, kv_type, plan.context());
  RankLayout layout{.weights = PlaceWeights(model, rank, placer), .kv_type = kv_type};
  layout.page_bytes = RoundUp(placer.page_bytes(), kLockedBytes);
  layout.state_bytes = RoundUp(placer.state_bytes(), kLockedBytes);
  layout.state_slots = plan.parallel() + kMaxMarks;
  layout.limits = LimitsOf(model, plan, rank, placer.limits());
  ASSIGN_OR_RETURN(layout.threads, CountThreads(rank));
  layout.widths = {model.residual_width(), placer.working_width(), LookedUpWidth(layout.weights)};
  layout.activations = PlaceActivations(layout.limits, layout.widths, plan.step_rows());
  layout.sequences = PlaceSequences(plan, layout.limits);
  layout.staging = PlaceStaging(plan, layout);
  layout.working_bytes = layout.activations.bytes + layout.sequences.bytes +
                         layout.state_slots * layout.state_bytes +
                         ScratchBytes(layout.limits, layout.threads) +
                         (layout.threads > 0 ? kStepsInFlight * layout.staging.bytes : 0);
  if (layout.widths.looked_up > 0) {
    layout.lookup_bytes = std::min(kRowCacheBytes, 2 * model.ngrams.rows.bytes()) +
                          kWordBytes * plan.step_rows() * layout.widths.looked_up;
  }
  return layout;
}

}  // namespace yoke

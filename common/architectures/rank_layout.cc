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
  if (!plan.draft_head().empty() && model.draft_head == nullptr) {
    return Invalid("the plan has a draft head, but the model has none");
  }
  if (const int most = model.vision ? kMaxImageTokens : 0;
      plan.image_tokens() < 0 || plan.image_tokens() > most) {
    return Invalid("images of %d tokens are outside 0 to %d", plan.image_tokens(), most);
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
  return layout;
}

v1::LayerShare WholeLayer(const ModelSpec& model) {
  v1::LayerShare share;
  share.mutable_heads()->set_end(model.heads);
  share.mutable_dense_columns()->set_end(model.dense_width);
  share.mutable_experts()->set_end(model.experts);
  share.mutable_expert_columns()->set_end(model.expert_width);
  return share;
}

// It drafts without the other ranks, and so needs the whole vocabulary.
DraftHeadLayout PlaceDraftHead(const ModelSpec& model, const WeightsLayout& own, bool on_gpu,
                               SharePlacer& placer) {
  const ModelSpec& head = *model.draft_head;
  const auto table = [&](const Window& special, const Window& usual, Interval held) {
    return special.empty() && held.size() < model.vocabulary ? usual : special;
  };
  const Window embedding = table(head.embedding, model.embedding, own.embedding_rows);
  DraftHeadLayout layout = {.state_offset_bytes = placer.state_bytes()};
  layout.join = placer.Join(head.join);
  layout.weights = {
      .embedding = on_gpu ? Placed{embedding} : placer.Matrix(embedding),
      .final_norm = placer.Floats(head.final_norm),
      .head = placer.Matrix(
          table(head.head, model.head.empty() ? model.embedding : model.head, own.vocabulary)),
      .is_embedding_on_host = on_gpu && !embedding.empty(),
      .final_streams = placer.Streams(head.final_streams),
      .layers = {placer.Layer(head.layers.front(), WholeLayer(head), false)}};
  layout.state_bytes = placer.state_bytes() - layout.state_offset_bytes;
  return layout;
}

bool EncodesImages(const ModelSpec& model, const v1::Plan& plan, Interval embedding_rows) {
  return model.vision && plan.image_tokens() > 0 &&
         model.vision->placeholder >= embedding_rows.begin &&
         model.vision->placeholder < embedding_rows.end;
}

// Completes the limits that the shares have set.
OpLimits LimitsOf(const ModelSpec& model, const v1::Plan& plan, const v1::RankPlan& rank,
                  OpLimits limits) {
  limits.rows = rank.tiers().has_cache() ? plan.own_rows() : plan.step_rows();
  limits.sampled_rows = std::clamp(kLeastSampledRows, plan.parallel(), limits.rows);
  const bool staggers = rank.tiers().has_cache() && plan.speculate() != "off" && !plan.exact();
  limits.side_rows = staggers ? std::min(limits.rows, kMostWindowRows) / 2 : 0;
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

ActivationsLayout PlaceActivations(const RankLayout& layout, int step_rows) {
  const OpLimits& limits = layout.limits;
  const PassWidths& widths = layout.widths;
  Packer memory;
  return {.pass = PlacePass(widths, limits.rows, memory),
          .picked = memory.Take(kWordBytes * limits.sampled_rows * widths.residual),
          .logits = memory.Take(kWordBytes * limits.sampled_rows * limits.vocabulary),
          .places = memory.Take(kRowPlaceBytes * step_rows),
          .window_marks = memory.Take(kWordBytes * kMostWindowRows),
          .output_places = memory.Take(kRowPlaceBytes * step_rows),
          .output_rows = memory.Take(kWordBytes * step_rows),
          .sampled = memory.Take(kSampledTokenBytes * step_rows),
          .kept_state = memory.Take(layout.draft_head ? layout.draft_head->state_bytes : 0),
          .bytes = memory.bytes()};
}

SequencesLayout PlaceSequences(const v1::Plan& plan, const OpLimits& limits) {
  // The token drawn after a full context is stored too.
  const int tokens = plan.context() + 1;
  const int pages = DivideUp(plan.context(), kPageTokens);
  const int mask_words = DivideUp(limits.vocabulary, 32);
  const int biases = limits.vocabulary > 0 ? kMaxLogitBiases : 0;
  const bool has_images = plan.image_tokens() > 0;
  Packer memory;
  return {.tokens_per_slot = tokens,
          .pages_per_slot = pages,
          .mask_words = mask_words,
          .biases_per_slot = biases,
          .tokens = memory.Take(kWordBytes * plan.parallel() * tokens),
          .pages = memory.Take(kWordBytes * plan.parallel() * pages),
          .sampling = memory.Take(kSamplingBytes * plan.parallel()),
          .masks = memory.Take(kWordBytes * plan.parallel() * mask_words),
          .biases = memory.Take(kLogitBiasBytes * plan.parallel() * biases),
          .halts = memory.Take(kHaltsBytes * plan.parallel()),
          .has_images = has_images,
          .images = memory.Take(has_images ? kImageSpansBytes * plan.parallel() : 0),
          .bytes = memory.bytes()};
}

// Has room for a step's rows and one prompt of full length. Uploads beyond that wait for the queue.
StagingLayout PlaceStaging(const v1::Plan& plan, const RankLayout& layout) {
  const SequencesLayout& sequences = layout.sequences;
  Packer memory;
  memory.Take((kHaltsBytes + kWordBytes * layout.widths.looked_up) * plan.parallel());
  memory.Take(sequences.has_images ? kImageSpansBytes * plan.parallel() : 0);
  memory.Take((2 * kRowPlaceBytes + kWordBytes) * plan.step_rows() + kWordBytes * kMostWindowRows);
  memory.Take(kWordBytes * (sequences.tokens_per_slot + sequences.pages_per_slot));
  memory.Take((kSamplingBytes + (2 + sequences.mask_words) * kWordBytes) * plan.parallel());
  memory.Take(kLogitBiasBytes * sequences.biases_per_slot);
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

int SpareSlots(const v1::Plan& plan) {
  return plan.speculate() == "off" ? kMaxPromptMarks : kMaxMarks;
}

LoanLayout LayOutLoan(const RankLayout& layout, int rows) {
  if (rows <= layout.limits.rows) return {layout.limits};
  OpLimits limits = layout.limits;
  limits.rows = rows;
  limits.side_rows = 0;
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
  const Interval vocabulary = layout.weights.vocabulary;
  if (!plan.draft_head().empty() && vocabulary.begin == 0 && !vocabulary.empty()) {
    layout.draft_head = PlaceDraftHead(model, layout.weights, rank.gpu() >= 0, placer);
  }
  layout.page_bytes = RoundUp(placer.page_bytes(), kLockedBytes);
  layout.state_bytes = RoundUp(placer.state_bytes(), kLockedBytes);
  layout.state_slots = plan.parallel() + SpareSlots(plan);
  layout.limits = LimitsOf(model, plan, rank, placer.limits());
  ASSIGN_OR_RETURN(layout.threads, CountThreads(rank));
  if (EncodesImages(model, plan, layout.weights.embedding_rows)) {
    layout.vision = LayOutVision(*model.vision, std::min(plan.image_tokens(), plan.context()),
                                 layout.threads, placer);
  }
  layout.weights.bytes = placer.weight_bytes();
  layout.widths = {model.residual_width(), placer.working_width(), LookedUpWidth(layout.weights)};
  layout.activations = PlaceActivations(layout, plan.step_rows());
  layout.sequences = PlaceSequences(plan, layout.limits);
  layout.staging = PlaceStaging(plan, layout);
  layout.working_bytes =
      layout.activations.bytes + layout.sequences.bytes + layout.state_slots * layout.state_bytes +
      (layout.vision ? layout.vision->bytes : 0) + ScratchBytes(layout.limits, layout.threads) +
      (layout.threads > 0 ? kStepsInFlight * layout.staging.bytes : 0);
  if (layout.widths.looked_up > 0) {
    layout.lookup_bytes = std::min(kRowCacheBytes, 2 * model.ngrams.rows.bytes()) +
                          kWordBytes * plan.step_rows() * layout.widths.looked_up;
  }
  return layout;
}

}  // namespace yoke

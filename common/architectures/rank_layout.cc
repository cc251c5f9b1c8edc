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
constexpr int64_t kHalfBytes = 2;

// Scoring a prompt reads the whole head once for each group of this many rows.
constexpr int kLeastSampledRows = 16;

// Small enough that sizes cannot overflow.
constexpr int kMaxStepRows = 1 << 16;
constexpr int kMaxContext = 1 << 25;

class WeightPacker : public Packer {
 public:
  Placed Matrix(const Window& source) { return {source, Take(source.bytes())}; }
  Placed Vector(const Window& source) { return {source, Take(source.columns * kWordBytes)}; }
};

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
  RETURN_IF_ERROR(CheckRange(share.heads(), model.heads, cuts.heads, "heads"));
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

AttentionShare PlaceAttention(const ModelSpec& model, const AttentionSpec& spec, Interval heads,
                              WeightPacker& weights, Packer& page) {
  if (heads.empty()) return {};
  const Interval kv_heads = KvHeadsOf(model, heads);
  const Interval queries = heads * model.head_width;
  const Interval keys = kv_heads * model.head_width;
  const int64_t page_bytes = 2 * kHalfBytes * kPageTokens * keys.size();
  return {.heads = heads,
          .kv_heads = kv_heads,
          .norm = weights.Vector(spec.norm),
          .query = weights.Matrix(spec.query.CutRows(queries)),
          .key = weights.Matrix(spec.key.CutRows(keys)),
          .value = weights.Matrix(spec.value.CutRows(keys)),
          .output = weights.Matrix(spec.output.CutColumns(queries)),
          .query_norm = weights.Vector(spec.query_norm),
          .key_norm = weights.Vector(spec.key_norm),
          .page_offset_bytes = page.Take(page_bytes),
          .page_bytes = page_bytes};
}

DenseShare PlaceDense(const LayerSpec& spec, Interval columns, WeightPacker& weights) {
  if (columns.empty()) return {};
  const GatedSpec part = spec.dense.Cut(columns);
  return {.columns = columns,
          .norm = weights.Vector(spec.feed_forward_norm),
          .gate = weights.Matrix(part.gate),
          .up = weights.Matrix(part.up),
          .down = weights.Matrix(part.down)};
}

ExpertsShare PlaceExperts(const LayerSpec& spec, const v1::LayerShare& share, bool has_tiers,
                          WeightPacker& weights) {
  const Interval experts = ToInterval(share.experts());
  const Interval shared = ToInterval(share.shared_experts());
  const Interval columns = shared.empty() ? ToInterval(share.expert_columns())
                                          : Interval{0, spec.experts.front().gate.rows};
  if ((experts.empty() && shared.empty()) || columns.empty()) return {};
  const GatedSpec part = spec.experts.front().Cut(columns);
  Packer slot;
  slot.Take(part.gate.bytes());
  const int64_t up = slot.Take(part.up.bytes());
  const int64_t down = slot.Take(part.down.bytes());
  const auto take = [&](int64_t bytes) { return weights.Take(has_tiers ? 0 : bytes); };
  return {.experts = experts,
          .columns = columns,
          .shared = shared,
          .norm = weights.Vector(spec.feed_forward_norm),
          .router = weights.Matrix(spec.router),
          .has_tiers = has_tiers,
          .table_offset_bytes = take(std::ssize(spec.experts) * int64_t{sizeof(void*)}),
          .slots_offset_bytes = take(experts.size() * slot.bytes()),
          .slot_bytes = slot.bytes(),
          .up_in_slot_bytes = up,
          .down_in_slot_bytes = down};
}

WeightsLayout PlaceWeights(const ModelSpec& model, const v1::RankPlan& rank, Packer& page) {
  WeightPacker weights;
  WeightsLayout layout{.embedding_rows = ToInterval(EmbeddingRows(rank)),
                       .vocabulary = ToInterval(rank.vocabulary())};
  const bool is_tied = model.head.empty();
  const bool serves_as_head = is_tied && layout.embedding_rows == layout.vocabulary;
  // A step reads only a few of its rows, so experts make better use of the VRAM.
  layout.is_embedding_on_host = rank.tiers().has_cache() && !serves_as_head;
  const Window embedding = model.embedding.CutRows(layout.embedding_rows);
  layout.embedding = layout.is_embedding_on_host ? Placed{embedding} : weights.Matrix(embedding);
  if (!layout.vocabulary.empty()) {
    layout.final_norm = weights.Vector(model.final_norm);
    if (!serves_as_head) {
      const Window& head = is_tied ? model.embedding : model.head;
      layout.head = weights.Matrix(head.CutRows(layout.vocabulary));
    }
  }
  layout.frequencies_offset_bytes = weights.Take(std::ssize(model.rope_frequencies) * kWordBytes);
  for (int layer = 0; layer < rank.layers_size(); ++layer) {
    const LayerSpec& spec = model.layers[layer];
    const v1::LayerShare& share = rank.layers(layer);
    layout.layers.push_back(
        {PlaceAttention(model, spec.attention, ToInterval(share.heads()), weights, page),
         PlaceDense(spec, ToInterval(share.dense_columns()), weights),
         PlaceExperts(spec, share, rank.has_tiers(), weights)});
  }
  layout.bytes = weights.bytes();
  return layout;
}

OpLimits LimitsOf(const ModelSpec& model, const v1::Plan& plan, int rows,
                  const WeightsLayout& weights) {
  OpLimits limits{.rows = rows,
                  .sampled_rows = std::clamp(kLeastSampledRows, plan.parallel(), rows),
                  .hidden = model.hidden,
                  .head_width = model.head_width,
                  .experts = model.experts,
                  .experts_per_row = model.experts_per_row,
                  .vocabulary = weights.vocabulary.empty() ? 0 : model.vocabulary};
  for (const LayerLayout& layer : weights.layers) {
    limits.heads = std::max(limits.heads, layer.attention.heads.size());
    limits.dense_width = std::max(limits.dense_width, layer.dense.columns.size());
    limits.expert_width = std::max(limits.expert_width, layer.experts.columns.size());
  }
  return limits;
}

int QkvWidth(const ModelSpec& model, const WeightsLayout& weights) {
  int heads = 0;
  for (const LayerLayout& layer : weights.layers) {
    heads = std::max(heads, layer.attention.heads.size() + 2 * layer.attention.kv_heads.size());
  }
  return heads * model.head_width;
}

ActivationsLayout PlaceActivations(const OpLimits& limits, int qkv_width, int step_rows) {
  Packer memory;
  return {.residual = memory.Take(kWordBytes * limits.rows * limits.hidden),
          .qkv = memory.Take(kWordBytes * limits.rows * qkv_width),
          .picked = memory.Take(kWordBytes * limits.sampled_rows * limits.hidden),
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
          .bytes = memory.bytes()};
}

// Has room for a step's rows and one prompt of full length. Uploads beyond that wait for the queue.
StagingLayout PlaceStaging(const v1::Plan& plan, const SequencesLayout& sequences) {
  Packer memory;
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
          .residual = memory.Take(kWordBytes * rows * limits.hidden),
          .qkv = memory.Take(kWordBytes * rows * layout.qkv_width),
          .scratch = memory.Take(ScratchBytes(limits, layout.threads)),
          .bytes = memory.bytes()};
}

absl::StatusOr<RankLayout> LayOutRank(const ModelSpec& model, const v1::Plan& plan,
                                      const v1::RankPlan& rank) {
  RETURN_IF_ERROR(CheckRank(model, plan, rank));
  Packer page;
  RankLayout layout{.weights = PlaceWeights(model, rank, page)};
  layout.page_bytes = page.bytes();
  const int rows = rank.tiers().has_cache() ? plan.own_rows() : plan.step_rows();
  layout.limits = LimitsOf(model, plan, rows, layout.weights);
  ASSIGN_OR_RETURN(layout.threads, CountThreads(rank));
  layout.qkv_width = QkvWidth(model, layout.weights);
  layout.activations = PlaceActivations(layout.limits, layout.qkv_width, plan.step_rows());
  layout.sequences = PlaceSequences(plan, layout.limits);
  layout.staging = PlaceStaging(plan, layout.sequences);
  layout.working_bytes = layout.activations.bytes + layout.sequences.bytes +
                         ScratchBytes(layout.limits, layout.threads) +
                         (layout.threads > 0 ? kStepsInFlight * layout.staging.bytes : 0);
  return layout;
}

}  // namespace yoke

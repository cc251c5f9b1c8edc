#include "common/model/rank_layout.h"

#include <algorithm>

#include "common/base/affinity.h"
#include "common/files/errors.h"
#include "common/model/blocks/ngram_embedding.h"
#include "proto/plan.pb.h"

namespace yoke {
namespace {

// Pages and states are page-locked one by one when they are swapped out.
constexpr int64_t kLockedBytes = 4096;

// Scoring a prompt reads the whole head once for each group of this many rows.
constexpr int kLeastSampledRows = 16;

// Small enough that sizes cannot overflow.
constexpr int kMaxStepRows = 1 << 16;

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
  if (plan.context() < 1 || plan.context() > kMaxModelContext) {
    return Invalid("a context of %d tokens is outside 1 to %d", plan.context(), kMaxModelContext);
  }
  if (!plan.draft_head().empty() && model.draft_head == nullptr) {
    return Invalid("the plan has a draft head, but the model has none");
  }
  if (const int most = model.vision ? kMaxImageTokens : 0;
      plan.image_tokens() < 0 || plan.image_tokens() > most) {
    return Invalid("images of %d tokens are outside 0 to %d", plan.image_tokens(), most);
  }
  return CheckRanges(model, rank);
}

bool EncodesImages(const ModelSpec& model, const v1::Plan& plan, const v1::RankPlan& rank) {
  const Interval rows = ToInterval(EmbeddingRows(rank));
  return model.vision && plan.image_tokens() > 0 && model.vision->placeholder >= rows.begin &&
         model.vision->placeholder < rows.end;
}

// Emits the programs, which settles the weights, the pages and the state.
void EmitPrograms(const ModelSpec& model, const v1::Plan& plan, int rank, RankLayout& layout) {
  const v1::RankPlan& own = plan.ranks(rank);
  const Flow flow = FlowOf(plan);
  const bool encodes = EncodesImages(model, plan, own);
  ProgramBuilder builder(layout.kv_type);
  layout.head = EmitHead(builder, model, plan, rank, flow);
  layout.forward = EmitForward(builder, model, plan, rank, flow, {.inserts_images = encodes});
  if (const std::optional<Flow> shared = SharedFlowOf(plan)) {
    layout.shared_forward = EmitForward(builder, model, plan, rank, *shared,
                                        {.is_shared_path = true, .inserts_images = encodes});
  }
  const bool drafts = !plan.draft_head().empty() && rank == flow.sampler();
  if (drafts) layout.draft = EmitDraftHead(builder, model, flow, own.gpu() >= 0);
  if (encodes) layout.vision = *EmitVision(builder, *model.vision);
  layout.page_bytes = RoundUp(builder.page_bytes(), kLockedBytes);
  layout.state_bytes = RoundUp(builder.state_bytes(), kLockedBytes);
  layout.kept = builder.kept();
  layout.weights = builder.TakeWeights();
  std::vector<ExpertShard>& experts = layout.weights.experts;
  if (experts.size() > model.layers.size()) layout.weights.draft_experts = experts.back();
  experts.resize(model.layers.size());
}

// Sizes the activations and the back end's scratch memory for the largest of the programs.
void SetLimits(const ModelSpec& model, const v1::Plan& plan, const v1::RankPlan& rank,
               RankLayout& layout) {
  OpLimits& limits = layout.limits = {};
  limits.rows = rank.tiers().has_cache() ? plan.own_rows() : plan.step_rows();
  limits.sampled_rows = std::clamp(kLeastSampledRows, plan.parallel(), limits.rows);
  limits.hidden = model.hidden;
  limits.experts = model.experts;
  limits.experts_per_row = model.experts_per_row;
  limits.vocabulary = ToInterval(rank.vocabulary()).empty() ? 0 : model.vocabulary;
  layout.widths = {.residual = model.residual_width(),
                   .carried = model.carried_width,
                   .looked_up = layout.forward.looked_up_width};
  const auto fit = [&](const Program& program) {
    RaiseLimits(program, plan.context(), limits);
    layout.widths.working = std::max(layout.widths.working, program.working_width);
  };
  fit(layout.forward);
  fit(layout.head);
  if (layout.shared_forward) fit(*layout.shared_forward);
  if (layout.draft) {
    fit(layout.draft->follow);
    fit(layout.draft->predict);
  }
}

// Has room for a step's rows and one prompt of full length. Uploads beyond that wait for the queue.
StagingLayout PlaceStaging(const v1::Plan& plan, const RankLayout& layout) {
  const SequencesLayout& sequences = layout.sequences;
  Packer memory;
  memory.Take(kHaltsBytes * plan.parallel());
  memory.Take(sequences.has_images ? kImageSpansBytes * plan.parallel() : 0);
  memory.Take((2 * kRowPlaceBytes + kWordBytes) * plan.step_rows() + kWordBytes * kMaxVerifyRows);
  memory.Take(kWordBytes * (sequences.tokens_per_slot + sequences.pages_per_slot));
  memory.Take((2 * kSamplingBytes + 2 * kWordBytes) * plan.parallel());
  memory.Take(kWordBytes * sequences.mask_count * sequences.mask_words);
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

}  // namespace

int SpareSlots(const v1::Plan& plan) {
  return plan.speculate() == "off" ? kMaxPromptCheckpoints : kMaxStepCheckpoints;
}

LoanLayout LayOutLoan(const RankLayout& layout, int rows) {
  if (rows <= layout.limits.rows) return {layout.limits};
  OpLimits limits = layout.limits;
  limits.rows = rows;
  const PassLayout pass = {layout.widths, rows};
  Packer memory = pass.memory;
  return {limits, pass, memory.Take(ScratchBytes(limits, layout.threads)), memory.bytes()};
}

absl::StatusOr<RankLayout> LayOutRank(const ModelSpec& model, const v1::Plan& plan, int rank) {
  const v1::RankPlan& own = plan.ranks(rank);
  RETURN_IF_ERROR(CheckRank(model, plan, own));
  RankLayout layout = {.kv_type = plan.kv_int8() ? KvType::kInt8 : KvType::kF16};
  ASSIGN_OR_RETURN(layout.threads, CountThreads(own));
  EmitPrograms(model, plan, rank, layout);
  ResizeRank(model, plan, rank, layout);
  return layout;
}

void ResizeRank(const ModelSpec& model, const v1::Plan& plan, int rank, RankLayout& layout) {
  SetLimits(model, plan, plan.ranks(rank), layout);
  layout.state_slots = plan.parallel() + SpareSlots(plan);
  if (model.vision && layout.vision) {
    SizeVision(model.vision->shape, std::min(plan.image_tokens(), plan.context()), layout.threads,
               *layout.vision);
  }
  const OpLimits& limits = layout.limits;
  layout.activations = {{layout.widths, limits.rows},
                        limits,
                        plan.step_rows(),
                        layout.draft ? layout.draft->state_bytes : 0};
  layout.sequences = {plan.parallel(), plan.context(), limits.vocabulary, plan.image_tokens() > 0};
  layout.staging = PlaceStaging(plan, layout);
  layout.working_bytes =
      layout.activations.bytes + layout.sequences.bytes + layout.state_slots * layout.state_bytes +
      (layout.vision ? layout.vision->bytes : 0) + ScratchBytes(layout.limits, layout.threads) +
      (layout.threads > 0 ? kStepsInFlight * layout.staging.bytes : 0);
  if (layout.widths.looked_up > 0) {
    layout.lookup_bytes =
        std::min(kRowCacheBytes, 2 * NgramTableOf(model).rows.bytes()) +
        kWordBytes * (plan.step_rows() + limits.sampled_rows) * layout.widths.looked_up;
  }
}

}  // namespace yoke

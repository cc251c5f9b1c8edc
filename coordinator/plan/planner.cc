#include "coordinator/plan/planner.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/files/errors.h"
#include "common/model/draft_head.h"
#include "common/model/flow.h"
#include "coordinator/plan/advice.h"
#include "coordinator/plan/cold_nodes.h"
#include "coordinator/plan/cost_model.h"
#include "coordinator/plan/describe.h"
#include "coordinator/plan/fitting.h"
#include "coordinator/plan/gpu_sets.h"
#include "coordinator/plan/hosts.h"
#include "coordinator/plan/placement.h"
#include "coordinator/plan/speeds.h"
#include "coordinator/plan/subsets.h"

namespace yoke {
namespace {

constexpr int kMostRanksCompared = 8;
constexpr size_t kMostSetsCompared = 6;  // For each number of ranks: enough for all of four cards.
// Gains in speed. Below the first, one is within the cost model's error; beyond the second, it is
// worth a note at every start.
constexpr double kClearGain = 0.05;
constexpr double kNotableGain = 0.2;

absl::Status CheckOptions(const PlanOptions& options) {
  if (options.exact && options.speculate == "on") {
    return Invalid("--exact runs one token at a time, so it cannot go with --speculate on");
  }
  if (options.exact && options.prompt_path == "cpu") {
    return Invalid("--exact computes every expert on the GPU, so --prompt-path cannot be cpu");
  }
  absl::Status status;
  const auto check = [&](const char* option, std::optional<int64_t> value, int least,
                         int64_t most) {
    if (!value || (*value >= least && *value <= most)) return;
    status.Update(Invalid("%s is %d, but must be from %d to %d", option, *value, least, most));
  };
  check("--ranks", options.ranks, 1, kMaxRanks);
  check("--context", options.context, 1, kMaxContext);
  check("--parallel", options.parallel, 1, kMaxParallel);
  check("--vram-mib", options.vram_mib, 1, kMaxMib);
  check("--conversation-cache-mib", options.conversation_cache_mib, 0, kMaxMib);
  check("--expert-cache-slots", options.expert_cache_slots, 1, kMaxMib);
  check("--image-tokens", options.image_tokens, 1, kMaxImageTokens);
  check("--ram-mib", options.ram_mib, 1, kMaxMib);
  return status;
}

bool RunsOnCpu(const PlanInputs& inputs) {
  return yoke::RunsOnCpu(inputs.topology, inputs.options.devices);
}

absl::StatusOr<v1::Plan> PlaceOnGpus(const PlanInputs& inputs, const GpuChoice& choice,
                                     size_t most_sets) {
  const auto& [usable, left_out] = choice;
  const std::optional<int> ranks = inputs.options.ranks;
  if (!inputs.options.devices.empty()) {
    ASSIGN_OR_RETURN(const GpuList gpus, FindGpus(inputs.topology, inputs.options.devices));
    if (ranks && *ranks != std::ssize(gpus)) {
      return Invalid("--ranks is %d, but the --devices list has %d", *ranks, gpus.size());
    }
    return ChooseSubset(inputs, {gpus}, {});
  }
  if (usable.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat(absl::StrJoin(left_out, "; "), ". To run on the CPU, give --devices cpu"));
  }
  if (ranks > std::ssize(usable)) {
    return Invalid("--ranks is %d, but the number of usable GPUs is %d%s%s", *ranks, usable.size(),
                   left_out.empty() ? "" : "; ", absl::StrJoin(left_out, "; "));
  }
  const auto sets = [&](int size) { return GpuSets(inputs.topology, usable, size, most_sets); };
  if (ranks || usable.size() == 1) return ChooseSubset(inputs, sets(ranks.value_or(1)), {});
  return ChooseSubset(inputs, sets(2), sets(1));
}

// A plan with only its ranks' places, and the ranking that led to them.
absl::StatusOr<v1::Plan> Place(const PlanInputs& inputs, size_t most_sets = kMostGpuSets) {
  if (!inputs.options.hosts.empty()) return PlaceOnHosts(inputs);
  if (RunsOnCpu(inputs)) {
    const int subset = inputs.options.subset.value_or(1);
    if (subset != 1) return Invalid("--subset is %d, but CPU ranks have no subsets", subset);
    const int ranks = inputs.options.ranks.value_or(1);
    return PlaceCpuRanks(WithoutColdCores(inputs, ranks), ranks);
  }
  const GpuChoice choice = ChooseGpus(inputs.topology);
  ASSIGN_OR_RETURN(v1::Plan plan, PlaceOnGpus(inputs, choice, most_sets));
  for (const std::string& reason : choice.left_out) plan.add_left_out(reason);
  return plan;
}

int MostRanks(const PlanInputs& inputs) {
  const auto devices = RunsOnCpu(inputs) ? UsableCores(inputs.topology)
                                         : std::ssize(ChooseGpus(inputs.topology).usable);
  return std::clamp(static_cast<int>(devices), 1, kMostRanksCompared);
}

// The best plan for each number of ranks that fits, on any of the machine's devices of that kind.
std::vector<v1::Plan> PlanWorldSizes(PlanInputs inputs, int except_ranks = 0) {
  if (!RunsOnCpu(inputs)) inputs.options.devices.clear();
  inputs.options.subset.reset();
  std::vector<v1::Plan> plans;
  for (int ranks = 1; ranks <= MostRanks(inputs); ++ranks) {
    if (ranks == except_ranks) continue;
    inputs.options.ranks = ranks;
    absl::StatusOr<v1::Plan> plan = Place(inputs, kMostSetsCompared);
    if (plan.ok()) plan = FitModel(inputs, *plan);
    if (plan.ok()) plans.push_back(*std::move(plan));
  }
  return plans;
}

double GainOver(const v1::Plan& plan, const v1::Plan& other) {
  return other.prediction().request_seconds() / plan.prediction().request_seconds() - 1;
}

// If none fits, the most ranks come nearest.
int BestWorldSize(const PlanInputs& inputs) {
  std::vector<v1::Plan> plans = PlanWorldSizes(inputs.WithoutColdNode());
  if (plans.empty()) plans = PlanWorldSizes(inputs);
  if (plans.empty()) return MostRanks(inputs);
  const v1::Plan* best = plans.data();
  // More CPU ranks bring no more memory, so a longer context is no reason to take them.
  const int most = OnGpus(*best) ? kMaxContext : ContextFloor(*best);
  for (const v1::Plan& plan : plans) {
    const auto order =
        StandingOf(inputs.topology, plan, most) <=> StandingOf(inputs.topology, *best, most);
    if (order > 0 || (order == 0 && GainOver(plan, *best) > kClearGain)) best = &plan;
  }
  return best->ranks_size();
}

// Whether `other` gains so much, and gives up only context above the floor for it.
bool IsWorthAdvising(const PlanInputs& inputs, const v1::Plan& other, const v1::Plan& plan,
                     double gain) {
  return GainOver(other, plan) > gain && StandingOf(inputs.topology, other) >=
                                             StandingOf(inputs.topology, plan, ContextFloor(plan));
}

std::string DescribeGain(const v1::Plan& other, const v1::Plan& plan) {
  return absl::StrFormat(
      "a gain of %.0f%%, at %s for an agent's turn against %s, with the %s split and a context of "
      "%d, from %s rates",
      100 * GainOver(other, plan), FormatSeconds(other.prediction().request_seconds()),
      FormatSeconds(plan.prediction().request_seconds()), other.split(), other.context(),
      BasisOf(other.prediction()));
}

void NoteFasterWorldSize(const PlanInputs& inputs, v1::Plan& plan) {
  const std::vector<v1::Plan> others = PlanWorldSizes(inputs, plan.ranks_size());
  const v1::Plan* best = &plan;
  for (const v1::Plan& other : others) {
    if (IsWorthAdvising(inputs, other, plan, kNotableGain) && GainOver(other, *best) > kClearGain) {
      best = &other;
    }
  }
  if (best == &plan) return;
  const std::string option = RunsOnCpu(inputs) || inputs.options.devices.empty()
                                 ? absl::StrCat("--ranks ", best->ranks_size())
                                 : "--devices " + absl::StrJoin(GpuIndices(*best), ",");
  plan.add_notes(absl::StrFormat("%d %s predicted to be faster (%s): %s", best->ranks_size(),
                                 best->ranks_size() == 1 ? "rank is" : "ranks are", option,
                                 DescribeGain(*best, plan)));
}

// The ranking ignores measured rates, so they may show its choice to be a poor one.
void NoteFasterSubset(const PlanInputs& inputs, v1::Plan& plan) {
  const bool is_measured = std::ranges::any_of(plan.prediction().figures(), &v1::Figure::measured);
  if (!is_measured || plan.subsets_size() < 2 || plan.subset() != 1) return;
  GpuList gpus = ChooseGpus(inputs.topology).usable;
  std::erase_if(gpus, [&](const v1::Gpu* gpu) {
    return std::ranges::count(plan.subsets(1).gpus(), gpu->index()) == 0;
  });
  v1::Plan placed = PlaceGpuRanks(inputs.topology, gpus, inputs.options.shares_machine);
  placed.set_context(plan.context());
  const absl::StatusOr<v1::Plan> other = FitModel(inputs, placed);
  if (!other.ok() || !IsWorthAdvising(inputs, *other, plan, kClearGain)) return;
  plan.add_notes("these GPUs measure slower than was assumed, so --subset 2 may be faster: " +
                 DescribeGain(*other, plan));
}

// The head takes room from the experts, which it must be worth. Returns why it is not, or nothing.
std::string ObjectionToHead(const v1::Plan& without, const absl::StatusOr<v1::Plan>& with) {
  constexpr double kMostSlowing = 1.15;
  if (!with.ok()) return absl::StrCat(", since with it ", with.status().message());
  const double slowing = 1 + GainOver(without, *with);
  if (without.speculate() == "on" || slowing <= kMostSlowing) return "";
  return absl::StrFormat(
      ": it would make a turn without drafts take %.2f times as long. --speculate on uses it",
      slowing);
}

void TryDraftHead(PlanInputs inputs, const v1::Plan& placed, v1::Plan& plan) {
  if (inputs.model.draft_head == nullptr || plan.speculate() == "off") return;
  if (plan.speculate() == "auto") inputs.options.context = plan.context();
  v1::Plan headed = placed;
  headed.set_draft_head(DraftHeadName(inputs.model));
  absl::StatusOr<v1::Plan> with = FitModel(inputs, headed);
  // A head can move the shards, so a cold node has no say.
  const PlanInputs plain = inputs.WithoutColdNode();
  const absl::StatusOr<v1::Plan> twin = FitModel(plain, placed);
  const std::string objection = with.ok() && twin.ok()
                                    ? ObjectionToHead(*twin, FitModel(plain, headed))
                                    : ObjectionToHead(plan, with);
  if (!objection.empty()) {
    plan.add_notes("the draft head is not used" + objection);
    return;
  }
  plan = *std::move(with);
  plan.add_notes(absl::StrFormat("rank %d holds the draft head (%s)", FlowOf(plan).sampler(),
                                 plan.draft_head()));
}

void NoteTiers(const PlanOptions& options, v1::Plan& plan) {
  if (options.prompt_path != "auto" && plan.prompt_options().empty()) {
    plan.add_notes("--prompt-path has no effect, since no rank has an expert cache");
  }
  const auto reads_file = [](const v1::RankPlan& rank) { return rank.tiers().file_bytes() > 0; };
  if (std::ranges::any_of(plan.ranks(), reads_file)) {
    plan.add_notes("RAM is short, so the least popular experts are read from the file when needed");
  }
}

}  // namespace

absl::StatusOr<v1::Plan> MakePlan(const v1::Topology& topology, const ModelSpec& model,
                                  const PlanOptions& options, const v1::Rates& rates) {
  RETURN_IF_ERROR(CheckOptions(options));
  if (UsableCores(topology) == 0) {
    return absl::FailedPreconditionError("the machine shows no core that this process may use");
  }
  PlanInputs inputs{topology, model, options, rates};
  RETURN_IF_ERROR(CheckColdNode(inputs));
  const bool chooses_ranks = options.auto_ranks && (RunsOnCpu(inputs) || options.devices.empty());
  if (chooses_ranks) inputs.options.ranks = BestWorldSize(inputs);
  ASSIGN_OR_RETURN(const v1::Plan placed, Place(inputs));
  absl::StatusOr<v1::Plan> plan = FitModel(inputs, placed);
  const bool is_one_host = options.hosts.empty();
  if (absl::IsResourceExhausted(plan.status()) && is_one_host) {
    return absl::ResourceExhaustedError(
        absl::StrCat(plan.status().message(), ". ", AdviseOnFitting(inputs, placed)));
  }
  RETURN_IF_ERROR(plan.status());
  TryDraftHead(inputs, placed, *plan);
  TimePromptOptions(inputs, *plan);
  NoteTiers(options, *plan);
  NoteNumaSettings(topology, *plan);
  NoteFasterSubset(inputs, *plan);
  if (NeedsP2pOff(rates, *plan)) {
    plan->add_notes("these GPUs exchange data only without peer-to-peer access");
  }
  if (!chooses_ranks && is_one_host) NoteFasterWorldSize(inputs, *plan);
  return plan;
}

}  // namespace yoke

#include "coordinator/plan/fitting.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/model/host_ranks.h"
#include "coordinator/plan/balance.h"
#include "coordinator/plan/cold_nodes.h"
#include "coordinator/plan/cost_model.h"
#include "coordinator/plan/offloading.h"
#include "coordinator/plan/splits.h"

namespace yoke {
namespace {

// An agent needs the first. A CPU rank offloads to the disk, which only a far shorter one is worth.
constexpr int kGpuContextFloor = 65536;
constexpr int kCpuContextFloor = 8192;
constexpr int kMostDefaultContext = 262144;

// Above the floor, the KV cache takes a quarter at most of the room that it shares with an expert
// cache. Below it, a quarter at most of the context goes for efficient chunks and a draft head.
constexpr double kContextsBesideExperts = 4;
constexpr double kContextsWhenCramped = 4.0 / 3;

// The last context from `least` to `most` that `fits`, or else `least`. The steps are coarse, so
// that a few MiB change neither the context nor the ranking of GPU sets.
int LongestContext(int least, int most, absl::FunctionRef<bool(int)> fits) {
  std::vector<int> steps = {least};
  for (int context = least; context < most; steps.push_back(std::min(context, most))) {
    const auto fine = static_cast<int>(std::bit_floor(static_cast<unsigned>(context)) / 32);
    context += context < kGpuContextFloor ? std::max(fine, kPageTokens) : kGpuContextFloor / 2;
  }
  return *(std::partition_point(steps.begin() + 1, steps.end(), fits) - 1);
}

bool Allows(const PlanInputs& inputs, bool offloading) {
  return inputs.model.experts > 0 ? offloading || !inputs.options.expert_cache_slots : !offloading;
}

// Spends the spare memory of a trial that has its least sizes, and times the result.
absl::StatusOr<v1::Plan> Finish(const PlanInputs& inputs, absl::StatusOr<Trial> trial) {
  RETURN_IF_ERROR(trial.status());
  v1::Plan& plan = trial->plan();
  (plan.ranks(0).has_tiers() ? GrowOffloadedPlan : GrowResidentPlan)(inputs, *trial);
  RETURN_IF_ERROR(SizeSwapSpace(inputs.options, *trial));
  SetBudgets(*trial);
  RETURN_IF_ERROR(OfferPromptPaths(inputs, plan));
  *plan.mutable_prediction() = Predict(inputs, plan);
  return std::move(plan);
}

// Asks only what fits, and never what is faster, so that more memory cannot give a shorter context.
int DefaultContext(const PlanInputs& inputs, const v1::Plan& placed,
                   const std::vector<std::string_view>& splits, Balancer& balancer) {
  const int most = std::min(inputs.model.trained_context, kMostDefaultContext);
  const int floor = std::min(most, ContextFloor(placed));
  const bool drafts = inputs.model.draft_head != nullptr && placed.speculate() != "off";
  const auto fits = [&](const Strategy& strategy, const Demand& demand) {
    return Allows(inputs, strategy.offloads) && balancer.Find(strategy, demand) != nullptr;
  };
  const auto any_fits = [&](bool has_draft_head, const Demand& demand) {
    return std::ranges::any_of(splits, [&](std::string_view split) {
      return fits({split, true, has_draft_head}, demand) ||
             fits({split, false, has_draft_head}, demand);
    });
  };
  if (placed.context() > 0 && any_fits(false, {placed.context()})) return placed.context();
  if (!any_fits(false, {floor})) {
    return LongestContext(std::min(floor, kPageTokens), floor, [&](int context) {
      return any_fits(drafts, {context, true}) ||
             any_fits(false, {context, false, kContextsWhenCramped});
    });
  }
  // A longer context must not cost the draft head, or the choice between tensor and pipeline
  // parallelism; nor may it send a CPU rank's experts to the disk.
  const double parts = SpareMemoryParts(inputs.options, placed);
  return LongestContext(floor, most, [&](int context) {
    return std::ranges::all_of(splits, [&](std::string_view split) {
      if (split == "expert" && splits.size() > 1) return true;
      const Strategy resident = {split, false, drafts};
      const bool may_offload = OnGpus(placed) || !fits(resident, {floor});
      return (may_offload &&
              fits({split, true, drafts}, {context, true, kContextsBesideExperts})) ||
             fits(resident, {context, true, parts});
    });
  });
}

absl::StatusOr<v1::Plan> FitFastest(const PlanInputs& inputs, const v1::Plan& placed) {
  const PlanOptions& options = inputs.options;
  std::vector<std::string_view> splits = {std::begin(kSplits), std::end(kSplits)};
  if (placed.hosts_size() > 1 && placed.ranks_size() > placed.hosts_size()) {
    splits.push_back(kHybridSplit);
  }
  if (options.prompt_path == "shared") splits = {"layer"};
  if (placed.ranks_size() == 1) splits = {"tensor"};
  if (options.split != "auto") splits = {options.split};
  const auto check = [&](std::string_view split) {
    return CheckSplit(inputs.model, split, placed.ranks_size(), CountHosts(placed));
  };
  RETURN_IF_ERROR(check(splits.front()));
  std::erase_if(splits, [&](std::string_view split) { return !check(split).ok(); });

  Balancer balancer(inputs, placed);
  const int context =
      options.context ? *options.context : DefaultContext(inputs, placed, splits, balancer);
  std::vector<v1::Plan> plans;
  absl::Status failure;  // Of the first split's last strategy.
  for (const std::string_view split : splits) {
    absl::StatusOr<v1::Plan> plan;
    const auto add = [&](const Strategy& strategy) {
      if (!Allows(inputs, strategy.offloads)) return;
      plan = Finish(inputs, balancer.Fit(strategy, context));
      if (plan.ok()) plans.push_back(*plan);
    };
    add({split});
    if (plan.ok() && plan->step_rows() >= EfficientRows(*plan)) continue;
    add({.split = split, .offloads = true});
    if (!balancer.RoomFollowsSpeed()) add({.split = split, .offloads = true, .by_room = true});
    failure.Update(plan.status());
  }
  if (plans.empty()) return failure;
  return std::move(*std::ranges::min_element(plans, {}, CostOf));
}

// Sizes `placed`, which has cold nodes, with the shards and the context of the plan without them.
// Other shards would reduce in another order, and so round differently.
absl::StatusOr<v1::Plan> FitAlike(const PlanInputs& inputs, const v1::Plan& without,
                                  v1::Plan placed) {
  placed.set_split(without.split());
  for (int index = 0; index < placed.ranks_size(); ++index) {
    v1::RankPlan& rank = *placed.mutable_ranks(index);
    const v1::RankPlan& twin = without.ranks(index);
    *rank.mutable_layers() = twin.layers();
    *rank.mutable_vocabulary() = twin.vocabulary();
    if (twin.has_embedding()) *rank.mutable_embedding() = twin.embedding();
  }
  // A CPU rank keeps its experts in a hot pool, even if that holds them all.
  if (without.own_rows() > 0 || (!OnGpus(placed) && inputs.model.experts > 0)) {
    AddTiers(inputs.options, placed);
  }
  const std::vector<Pool> pools = MakePools(inputs, placed);
  Trial trial(inputs.model, pools, std::move(placed));
  SetLeastSizes({without.context()}, trial);
  if (!trial.Fits()) return trial.Shortfall();
  return Finish(inputs, std::move(trial));
}

}  // namespace

int ContextFloor(const v1::Plan& placed) {
  return OnGpus(placed) ? kGpuContextFloor : kCpuContextFloor;
}

absl::StatusOr<v1::Plan> FitModel(const PlanInputs& inputs, v1::Plan placed) {
  const PlanOptions& options = inputs.options;
  placed.set_parallel(options.parallel.value_or(options.exact ? 1 : 16));
  placed.set_exact(options.exact);
  placed.set_kv_int8(options.kv_int8);
  placed.set_speculate(options.exact ? "off" : options.speculate);
  placed.set_image_tokens(inputs.model.vision ? options.image_tokens : 0);
  placed.set_has_state(inputs.model.has_state);
  v1::Plan with_cold = placed;
  RETURN_IF_ERROR(ChooseColdNodes(inputs, with_cold));
  if (std::ranges::none_of(with_cold.ranks(), &v1::RankPlan::has_cold_node)) {
    return FitFastest(inputs, with_cold);
  }
  absl::StatusOr<v1::Plan> without = FitFastest(inputs, placed);
  if (!without.ok()) return FitFastest(inputs, with_cold);
  absl::StatusOr<v1::Plan> with = FitAlike(inputs, *without, std::move(with_cold));
  if (options.cold_node) return with;

  // A node that the user has not named is taken only if it does no harm.
  const auto has_cold_pool = [](const v1::RankPlan& rank) { return rank.tiers().cold_bytes() > 0; };
  if (with.ok() && (with->parked_pages() >= without->parked_pages() ||
                    std::ranges::any_of(with->ranks(), has_cold_pool))) {
    return with;
  }
  NoteNoColdNode(with.ok() ? "the ranks' own nodes have more room for idle conversations"
                           : with.status().message(),
                 *without);
  return without;
}

}  // namespace yoke

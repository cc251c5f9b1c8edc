#include "coordinator/plan/fitting.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "common/base/arithmetic.h"
#include "coordinator/plan/balance.h"
#include "coordinator/plan/cold_nodes.h"
#include "coordinator/plan/cost_model.h"
#include "coordinator/plan/prompt_options.h"
#include "coordinator/plan/sizing.h"
#include "coordinator/plan/spilling.h"
#include "coordinator/plan/splits.h"

namespace yoke {
namespace {

std::vector<std::string_view> SplitsToTry(const PlanOptions& options, const v1::Plan& placed) {
  if (options.split != "auto") return {options.split};
  if (placed.ranks_size() == 1) return {kSplits[0]};
  if (options.prompt_path == "shared") return {"layer"};
  return {std::begin(kSplits), std::end(kSplits)};
}

// A slower plan wins only if it buys a much longer context.
v1::Plan Fastest(const PlanInputs& inputs, std::vector<v1::Plan> plans) {
  const int longest = std::ranges::max_element(plans, {}, &v1::Plan::context)->context();
  std::erase_if(plans, [&](const v1::Plan& plan) { return 3 * plan.context() <= 2 * longest; });
  for (v1::Plan& plan : plans) *plan.mutable_prediction() = Predict(inputs, plan);
  return std::move(*std::ranges::min_element(
      plans, {}, [](const v1::Plan& plan) { return plan.prediction().request_seconds(); }));
}

absl::StatusOr<v1::Plan> FitWhole(const PlanInputs& inputs, const std::vector<Pool>& pools,
                                  const v1::Plan& placed) {
  const std::vector<double> weights = WeightsBySpeed(inputs.topology, placed);
  std::vector<v1::Plan> plans;
  absl::Status failure;  // Of the first split.
  for (const std::string_view split : SplitsToTry(inputs.options, placed)) {
    v1::Plan plan = placed;
    if (const absl::Status shape = SplitModel(inputs.model, split, weights, plan); !shape.ok()) {
      failure.Update(shape);
      continue;
    }
    absl::StatusOr<v1::Plan> sized = SizePlan(inputs, pools, plan);
    if (!sized.ok() || sized->context() < inputs.WantedContext()) {
      if (std::optional<v1::Plan> roomy = Rebalance(inputs, pools, weights, std::move(plan))) {
        if (sized.ok()) plans.push_back(*std::move(sized));
        sized = SizePlan(inputs, pools, *std::move(roomy));
      }
    }
    failure.Update(sized.status());
    if (sized.ok()) plans.push_back(*std::move(sized));
  }
  if (plans.empty()) return failure;
  return Fastest(inputs, std::move(plans));
}

// Shares follow speed or room, whichever is predicted to do better.
absl::StatusOr<v1::Plan> FitSpilled(const PlanInputs& inputs, const std::vector<Pool>& pools,
                                    const v1::Plan& placed) {
  std::vector<std::vector<double>> weightings = {WeightsBySpeed(inputs.topology, placed)};
  if (placed.ranks_size() > 1) {
    std::vector<double>& by_room = weightings.emplace_back();
    for (const int64_t room : RoomOfRanks(pools, placed)) {
      by_room.push_back(static_cast<double>(std::max(room - LeastUsefulVramBytes(), kMib)));
    }
  }
  std::vector<v1::Plan> plans;
  absl::Status failure;
  for (const std::string_view split : SplitsToTry(inputs.options, placed)) {
    for (const std::vector<double>& weights : weightings) {
      absl::StatusOr<v1::Plan> plan = placed;
      absl::Status status = SplitModel(inputs.model, split, weights, *plan);
      if (status.ok()) status = (plan = SizeSpilledPlan(inputs, pools, *std::move(plan))).status();
      if (status.ok()) status = OfferPromptPaths(inputs, *plan);
      if (status.ok()) ShareRam(pools, plans.emplace_back(*std::move(plan)));
      failure.Update(status);
    }
  }
  if (plans.empty()) return failure;
  return Fastest(inputs, std::move(plans));
}

absl::StatusOr<v1::Plan> WithParking(const PlanInputs& inputs, const std::vector<Pool>& pools,
                                     absl::StatusOr<v1::Plan> plan) {
  RETURN_IF_ERROR(plan.status());
  RETURN_IF_ERROR(SizeParking(inputs, pools, *plan));
  ShareRam(pools, *plan);
  return plan;
}

absl::StatusOr<v1::Plan> FitWholeOrSpilled(const PlanInputs& inputs, const v1::Plan& placed) {
  const std::vector<Pool> pools = MakePools(inputs, placed);
  const auto spill = [&] { return WithParking(inputs, pools, FitSpilled(inputs, pools, placed)); };
  const bool has_experts = inputs.model.experts > 0;
  if (has_experts && inputs.options.expert_cache_slots) return spill();

  absl::StatusOr<v1::Plan> whole = WithParking(inputs, pools, FitWhole(inputs, pools, placed));
  const bool is_cramped = whole.ok() ? whole->context() < inputs.AmpleContext()
                                     : absl::IsResourceExhausted(whole.status());
  if (!has_experts || !is_cramped) return whole;
  absl::StatusOr<v1::Plan> spilled = spill();
  // A context that is nearly as long is not worth the slower steps.
  const bool is_better = !whole.ok() || (spilled.ok() && spilled->context() > 2 * whole->context());
  return is_better ? spilled : whole;
}

// Sizes `placed`, which has cold nodes, with the shares and the context of the plan without them.
// Other shares would sum in another order.
absl::StatusOr<v1::Plan> FitAlike(PlanInputs inputs, const v1::Plan& without, v1::Plan placed) {
  inputs.options.context = without.context();
  placed.set_split(without.split());
  for (int index = 0; index < placed.ranks_size(); ++index) {
    v1::RankPlan& rank = *placed.mutable_ranks(index);
    const v1::RankPlan& twin = without.ranks(index);
    *rank.mutable_layers() = twin.layers();
    *rank.mutable_vocabulary() = twin.vocabulary();
    if (twin.has_embedding()) *rank.mutable_embedding() = twin.embedding();
  }
  // A CPU rank keeps its experts in a hot pool, even if that holds them all.
  const bool spills =
      without.own_rows() > 0 || (placed.ranks(0).gpu() < 0 && inputs.model.experts > 0);
  const std::vector<Pool> pools = MakePools(inputs, placed);
  ASSIGN_OR_RETURN(v1::Plan plan, WithParking(inputs, pools,
                                              (spills ? SizeSpilledPlan : SizePlan)(
                                                  inputs, pools, std::move(placed))));
  RETURN_IF_ERROR(OfferPromptPaths(inputs, plan));
  *plan.mutable_prediction() = Predict(inputs, plan);
  return plan;
}

// A node that the user has not named is taken only if it does no harm.
v1::Plan WithColdNodeIfBetter(v1::Plan without, absl::StatusOr<v1::Plan> with) {
  const auto has_cold_pool = [](const v1::RankPlan& rank) { return rank.tiers().cold_bytes() > 0; };
  if (!with.ok()) {
    NoteNoColdNode(with.status().message(), without);
  } else if (with->parked_pages() < without.parked_pages() &&
             std::ranges::none_of(with->ranks(), has_cold_pool)) {
    NoteNoColdNode("the ranks' own nodes have more room for idle conversations", without);
  } else {
    return *std::move(with);
  }
  return without;
}

}  // namespace

absl::StatusOr<v1::Plan> FitModel(const PlanInputs& inputs, v1::Plan placed) {
  placed.set_exact(inputs.options.exact);
  placed.set_kv_int8(inputs.options.kv_int8);
  placed.set_speculate(inputs.options.exact ? "off" : inputs.options.speculate);
  placed.set_image_tokens(inputs.model.vision ? inputs.options.image_tokens : 0);
  placed.set_has_state(inputs.model.has_state);
  v1::Plan with_cold = placed;
  RETURN_IF_ERROR(ChooseColdNodes(inputs, with_cold));
  if (std::ranges::none_of(with_cold.ranks(), &v1::RankPlan::has_cold_node)) {
    return FitWholeOrSpilled(inputs, with_cold);
  }
  absl::StatusOr<v1::Plan> without = FitWholeOrSpilled(inputs, placed);
  if (!without.ok()) return FitWholeOrSpilled(inputs, with_cold);
  absl::StatusOr<v1::Plan> with = FitAlike(inputs, *without, std::move(with_cold));
  if (inputs.options.cold_node) return with;
  return WithColdNodeIfBetter(*std::move(without), std::move(with));
}

}  // namespace yoke

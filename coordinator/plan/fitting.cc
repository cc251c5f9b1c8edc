#include "coordinator/plan/fitting.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "common/arithmetic.h"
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

}  // namespace

absl::StatusOr<v1::Plan> FitModel(const PlanInputs& inputs, v1::Plan placed) {
  RETURN_IF_ERROR(ChooseColdNodes(inputs, placed));
  placed.set_exact(inputs.options.exact);
  const std::vector<Pool> pools = MakePools(inputs.topology, inputs.options, placed);
  const auto spill = [&] { return WithParking(inputs, pools, FitSpilled(inputs, pools, placed)); };
  const bool has_experts = inputs.model.experts > 0;
  // A CPU rank with a cold node keeps its other experts in a hot pool, even if those are all.
  const bool wants_pools = placed.ranks(0).gpu() < 0 &&
                           std::ranges::any_of(placed.ranks(), &v1::RankPlan::has_cold_node);
  if (has_experts && (inputs.options.expert_cache_slots || wants_pools)) return spill();

  absl::StatusOr<v1::Plan> whole = WithParking(inputs, pools, FitWhole(inputs, pools, placed));
  const bool is_cramped = whole.ok() ? whole->context() < inputs.AmpleContext()
                                     : absl::IsResourceExhausted(whole.status());
  if (!has_experts || !is_cramped) return whole;
  absl::StatusOr<v1::Plan> spilled = spill();
  // A context that is nearly as long is not worth the slower steps.
  const bool is_better = !whole.ok() || (spilled.ok() && spilled->context() > 2 * whole->context());
  return is_better ? spilled : whole;
}

}  // namespace yoke

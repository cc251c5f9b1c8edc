#include "coordinator/plan/fitting.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/arithmetic.h"
#include "coordinator/plan/balance.h"
#include "coordinator/plan/cost_model.h"
#include "coordinator/plan/sizing.h"
#include "coordinator/plan/splits.h"

namespace yoke {
namespace {

std::vector<std::string_view> SplitsToTry(const PlanOptions& options, const v1::Plan& placed) {
  if (options.split != "auto") return {options.split};
  if (placed.ranks_size() == 1) return {kSplits[0]};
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

std::optional<v1::Plan> Spill(const PlanInputs& inputs, const std::vector<double>& weights,
                              v1::Plan plan) {
  const std::string_view split = SplitsToTry(inputs.options, plan).front();
  if (!SplitModel(inputs.model, split, weights, plan).ok()) {
    return std::nullopt;
  }
  SetTrialSizes(inputs.options, inputs.AmpleContext(), plan);
  plan.set_kv_pages(DivideUp(plan.context(), kPageTokens));
  const std::vector<Pool> pools = MakePools(inputs.topology, inputs.options, plan);
  ShareRam(pools, plan);
  const std::vector<int64_t> rooms = RoomOfRanks(pools, plan);
  const std::vector<RankFootprint> footprints = MeasureRanks(inputs.model, plan);
  int64_t all_spilled = 0;
  for (int index = 0; index < plan.ranks_size(); ++index) {
    Footprint need = footprints[index].vram;
    const int64_t spilled =
        std::max<int64_t>(MakeBudget(need, plan.kv_pages()).total_bytes() - rooms[index], 0);
    if (spilled > footprints[index].expert_bytes) return std::nullopt;
    all_spilled += spilled;
    need.weight_bytes -= spilled;
    v1::RankPlan& rank = *plan.mutable_ranks(index);
    v1::MemoryBudget& budget = *rank.mutable_memory() = MakeBudget(need, plan.kv_pages());
    budget.set_spilled_ram_bytes(std::min(spilled, rank.ram_share_bytes()));
    budget.set_spilled_file_bytes(spilled - budget.spilled_ram_bytes());
  }
  if (all_spilled == 0) return std::nullopt;  // What is short is not VRAM.
  return plan;
}

}  // namespace

absl::StatusOr<v1::Plan> FitModel(const PlanInputs& inputs, const v1::Plan& placed) {
  const std::vector<Pool> pools = MakePools(inputs.topology, inputs.options, placed);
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
  v1::Plan best = Fastest(inputs, std::move(plans));
  RETURN_IF_ERROR(SizeParking(inputs, pools, best));
  ShareRam(pools, best);
  return best;
}

// Shares follow speed or room, whichever is predicted to do better.
std::optional<v1::Plan> SpillExperts(const PlanInputs& inputs, const v1::Plan& placed) {
  std::vector<double> by_room;
  for (const int64_t room :
       RoomOfRanks(MakePools(inputs.topology, inputs.options, placed), placed)) {
    by_room.push_back(static_cast<double>(std::max(room - LeastUsefulVramBytes(), kMib)));
  }
  std::vector<v1::Plan> plans;
  for (const std::vector<double>& weights : {WeightsBySpeed(inputs.topology, placed), by_room}) {
    if (std::optional<v1::Plan> plan = Spill(inputs, weights, placed))
      plans.push_back(*std::move(plan));
  }
  if (plans.empty()) return std::nullopt;
  return Fastest(inputs, std::move(plans));
}

}  // namespace yoke

#include "coordinator/plan/balance.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "common/base/arithmetic.h"
#include "common/model/draft_head.h"
#include "coordinator/plan/hosts.h"
#include "coordinator/plan/offloading.h"
#include "coordinator/plan/speeds.h"
#include "coordinator/plan/splits.h"

namespace yoke {
namespace {

// Weights move in whole units, so that searches for different demands meet the same shards.
constexpr double kUnits = 256;
constexpr double kLeastWeight = 1.0 / (1 << 12);
constexpr int kMostRounds = 16;

double Sum(const std::vector<double>& values) { return std::reduce(values.begin(), values.end()); }

}  // namespace

// The speeds are the nominal ones, since noise should not give equal cards unequal shards.
Balancer::Balancer(const PlanInputs& inputs, const v1::Plan& placed)
    : inputs_(inputs),
      placed_(placed),
      pools_(MakePools(inputs, placed)),
      rooms_(RoomOfRanks(pools_, placed)) {
  for (const v1::RankPlan& rank : placed.ranks()) {
    const v1::Gpu* gpu = FindGpu(OfHost(inputs.topology, rank.host()), rank.gpu());
    const int64_t room = std::max(rooms_[by_room_.size()] - LeastUsefulVramBytes(), kMib);
    by_speed_.push_back(gpu != nullptr ? PeakVramBytesPerSecond(*gpu) : CoresOf(rank));
    by_room_.push_back(static_cast<double>(room));
  }
  for (Weights* weights : {&by_speed_, &by_room_}) {
    for (const double sum = Sum(*weights); double& weight : *weights)
      weight = weight / sum * kUnits;
  }
}

Trial& Balancer::Try(const Strategy& strategy, const Weights& weights, const Demand& demand) {
  const ModelSpec& model = inputs_.model;
  const auto [place, is_new] =
      trials_.try_emplace({strategy.split, strategy.offloads, strategy.has_draft_head, weights},
                          model, pools_, placed_);
  if (v1::Plan& plan = place->second.plan(); is_new) {
    YOKE_CHECK(SplitModel(model, strategy.split, weights, plan).ok());
    if (strategy.has_draft_head) plan.set_draft_head(DraftHeadName(model));
    if (strategy.offloads) AddTiers(inputs_.options, plan);
    if (plan.ranks(0).tiers().has_cache()) ShareLayers(model, Weights(weights.size(), 1), plan);
  }
  SetLeastSizes(demand, place->second);
  return place->second;
}

// Ranks that lack room give up the weight that would free it if all their bytes were sharded. That
// errs on the short side, so the search does not pass over shards that fit.
Trial* Balancer::Find(const Strategy& strategy, const Demand& demand) {
  Weights weights = strategy.by_room ? by_room_ : by_speed_;
  std::vector<double> last_lacks;
  double least_move = 1;
  for (int round = 0; round < kMostRounds; ++round) {
    Trial& trial = Try(strategy, weights, demand);
    if (trial.Fits()) return &trial;
    std::vector<double> lacks, spares;
    double sharded_bytes = 0;
    for (const RankFootprint& rank : trial.Measure()) {
      const int64_t need = rank.device().BytesWith(trial.plan().kv_pages());
      const auto spare = static_cast<double>(rooms_[lacks.size()] - need);
      lacks.push_back(std::max(-spare, 0.0));
      spares.push_back(std::max(spare, 0.0));
      sharded_bytes += static_cast<double>(need - rank.device().runtime_bytes);
    }
    if (Sum(lacks) == 0 || Sum(lacks) > Sum(spares)) break;
    // Shards change in whole layers, heads and blocks, so a small move may change nothing.
    least_move = std::exchange(last_lacks, lacks) == lacks ? 2 * least_move : 1;
    double moved = 0;
    for (size_t rank = 0; rank < weights.size(); ++rank) {
      if (lacks[rank] == 0) continue;
      const double move = std::max(std::floor(kUnits * lacks[rank] / sharded_bytes), least_move);
      moved += std::exchange(weights[rank], std::max(weights[rank] - move, kLeastWeight));
      moved -= weights[rank];
    }
    for (size_t rank = 0; rank < weights.size(); ++rank) {
      weights[rank] += moved * (spares[rank] / Sum(spares));
    }
  }
  return nullptr;
}

absl::StatusOr<Trial> Balancer::Fit(const Strategy& strategy, int context) {
  Trial* found = Find(strategy, {context, /*efficient_chunks=*/true});
  if (found == nullptr) found = Find(strategy, {context});
  if (found == nullptr) return Try(strategy, by_speed_, {context}).Shortfall();
  SetLeastSizes({context}, *found);
  return *found;
}

}  // namespace yoke

#include "coordinator/plan/balance.h"

#include <algorithm>
#include <numeric>

#include "common/base/arithmetic.h"
#include "coordinator/plan/placement.h"
#include "coordinator/plan/sizing.h"
#include "coordinator/plan/speeds.h"
#include "coordinator/plan/splits.h"

namespace yoke {
namespace {

// Shares move in whole layers, heads and blocks, and not all of a rank's bytes move with its share,
// so the right weights take a few tries.
constexpr int kMostRounds = 6;
constexpr double kMarginBytes = 32.0 * kMib;
constexpr double kLeastWeight = 1e-6;

struct Load {
  std::vector<double> spare_bytes;  // Of each rank. Negative if it lacks room.
  double shared_bytes = 0;          // The weights and the KV of all ranks.
  bool is_hopeless = false;         // The weights alone exceed the room of all ranks.
};

// With as much KV as all ranks together could hold.
Load MeasureLoad(const PlanInputs& inputs, const std::vector<int64_t>& rooms,
                 const v1::Plan& plan) {
  const std::vector<RankFootprint> ranks = MeasureRanks(inputs.model, plan);
  Footprint all;
  for (const RankFootprint& rank : ranks) all += rank.device();
  const int64_t room = std::reduce(rooms.begin(), rooms.end());
  const int64_t wanted = DivideUp(inputs.WantedContext(), kPageTokens);
  const int64_t pages = std::clamp<int64_t>((room - all.fixed_bytes()) / all.page_bytes,
                                            inputs.options.context ? wanted : 1, wanted);
  Load load{.shared_bytes = static_cast<double>(all.weight_bytes + pages * all.page_bytes),
            .is_hopeless = all.weight_bytes + all.runtime_bytes > room};
  for (size_t i = 0; i < ranks.size(); ++i) {
    const Footprint& need = ranks[i].device();
    load.spare_bytes.push_back(
        static_cast<double>(rooms[i] - need.fixed_bytes() - pages * need.page_bytes));
  }
  return load;
}

// The ranks below a level give up what they lack, and the others take it as they have room.
void Shift(const Load& load, std::vector<double>& weights) {
  const std::vector<double>& spare = load.spare_bytes;
  const double mean = std::reduce(spare.begin(), spare.end()) / static_cast<double>(spare.size());
  const double level = std::min(mean, kMarginBytes);
  const double sum = std::reduce(weights.begin(), weights.end());
  double given = 0;
  double surplus = 1;
  for (size_t rank = 0; rank < weights.size(); ++rank) {
    const double had = weights[rank] / sum;
    const double lack = std::max(level - spare[rank], 0.0) / load.shared_bytes;
    weights[rank] = std::max(had - lack, kLeastWeight);
    given += std::max(had - weights[rank], 0.0);
    surplus += std::max(spare[rank] - level, 0.0);
  }
  for (size_t rank = 0; rank < weights.size(); ++rank) {
    weights[rank] += given * std::max(spare[rank] - level, 0.0) / surplus;
  }
}

}  // namespace

std::vector<double> WeightsBySpeed(const v1::Topology& topology, const v1::Plan& placed) {
  std::vector<double> weights;
  for (const v1::RankPlan& rank : placed.ranks()) {
    const v1::Gpu* gpu = FindGpu(topology, rank.gpu());
    weights.push_back(gpu != nullptr ? PeakVramBytesPerSecond(*gpu) : CoresOf(rank));
  }
  return weights;
}

std::optional<v1::Plan> Rebalance(const PlanInputs& inputs, const std::vector<Pool>& pools,
                                  std::vector<double> weights, v1::Plan plan) {
  if (plan.ranks_size() == 1) return std::nullopt;
  const std::vector<int64_t> rooms = RoomOfRanks(pools, plan);
  const std::string split = plan.split();
  SetTrialSizes(inputs, plan);
  Load load = MeasureLoad(inputs, rooms, plan);
  if (load.is_hopeless) return std::nullopt;

  std::optional<v1::Plan> best;
  double best_spare = std::ranges::min(load.spare_bytes);
  for (int round = 0; round < kMostRounds && best_spare < 0; ++round) {
    Shift(load, weights);
    YOKE_CHECK(SplitModel(inputs.model, split, weights, plan).ok());
    load = MeasureLoad(inputs, rooms, plan);
    if (const double spare = std::ranges::min(load.spare_bytes); spare > best_spare) {
      best_spare = spare;
      best = plan;
    }
  }
  return best;
}

}  // namespace yoke

// How large each rank's share of the model is. A list of weights is what SplitModel takes.
#pragma once

#include <optional>
#include <vector>

#include "coordinator/plan/inputs.h"
#include "coordinator/plan/pools.h"
#include "proto/plan.pb.h"

namespace yoke {

// Every rank waits for the slowest, so shares follow the devices' speeds. Those are the nominal
// ones, since noise in a measurement should not give equal cards unequal shares.
std::vector<double> WeightsBySpeed(const v1::Topology& topology, const v1::Plan& placed);

// `plan`, which is split by `weights`, with just so much moved from the ranks that lack room to the
// others as gives the wanted context, or else the longest. Returns nothing if no move helps.
std::optional<v1::Plan> Rebalance(const PlanInputs& inputs, const std::vector<Pool>& pools,
                                  std::vector<double> weights, v1::Plan plan);

}  // namespace yoke

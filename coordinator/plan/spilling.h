// Sizes a plan whose devices have no room for all of their experts.
#pragma once

#include <vector>

#include "common/base/status.h"
#include "coordinator/plan/inputs.h"
#include "coordinator/plan/pools.h"
#include "proto/plan.pb.h"

namespace yoke {

// Like SizePlan, but gives the ranks expert tiers. The model must have experts.
absl::StatusOr<v1::Plan> SizeSpilledPlan(const PlanInputs& inputs, const std::vector<Pool>& pools,
                                         v1::Plan plan);

}  // namespace yoke

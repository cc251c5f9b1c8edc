// Chooses the context, the step and the KV cache for a plan whose split is fixed.
#pragma once

#include <vector>

#include "common/status.h"
#include "coordinator/plan/inputs.h"
#include "coordinator/plan/pools.h"
#include "proto/plan.pb.h"

namespace yoke {

// Completes `plan` with the sizes and the budgets. Fails only with ResourceExhausted, naming the
// memory that is shortest, the bytes needed and the bytes free.
absl::StatusOr<v1::Plan> SizePlan(const PlanInputs& inputs, const std::vector<Pool>& pools,
                                  v1::Plan plan);

// Gives a sized plan its room in RAM for idle conversations. Fails only with ResourceExhausted.
absl::Status SizeParking(const PlanInputs& inputs, const std::vector<Pool>& pools, v1::Plan& plan);

// Sets `context`, `parallel` and an efficient `step_rows`, whether or not they fit.
void SetTrialSizes(const PlanOptions& options, int context, v1::Plan& plan);

}  // namespace yoke

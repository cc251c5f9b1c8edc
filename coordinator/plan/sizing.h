// Chooses the context, the step and the KV cache for a plan whose split is fixed.
#pragma once

#include <vector>

#include "common/base/status.h"
#include "coordinator/plan/inputs.h"
#include "coordinator/plan/pools.h"
#include "proto/plan.pb.h"

namespace yoke {

// A large step gives each expert enough rows to fill tensor-core tiles. A CPU is limited by
// arithmetic long before that, and a larger step would only delay the other requests.
inline constexpr int kGpuStepRows = 8192;
inline constexpr int kCpuStepRows = 256;
inline constexpr int kFewestStepRows = 64;
// Steps grow past this only with memory that the context does not want.
inline constexpr int kEfficientStepRows = 2048;

// Completes `plan` with the sizes and the budgets. Fails only with ResourceExhausted, naming the
// memory that is shortest, the bytes needed and the bytes free.
absl::StatusOr<v1::Plan> SizePlan(const PlanInputs& inputs, const std::vector<Pool>& pools,
                                  v1::Plan plan);

// Gives a sized plan its room in RAM for idle conversations. Fails only with ResourceExhausted.
absl::Status SizeParking(const PlanInputs& inputs, const std::vector<Pool>& pools, v1::Plan& plan);

// Sets the wanted `context`, `parallel` and an efficient `step_rows`, whether or not they fit.
void SetTrialSizes(const PlanInputs& inputs, v1::Plan& plan);

// The parked pages whose room experts must leave.
int64_t ReservedParkedPages(const PlanInputs& inputs, const std::vector<RankFootprint>& ranks,
                            int context);

}  // namespace yoke

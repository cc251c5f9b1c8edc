// Fits a model onto ranks that are already placed, by the split that is predicted to be fastest.
#pragma once

#include <optional>

#include "common/status.h"
#include "coordinator/plan/inputs.h"
#include "proto/plan.pb.h"

namespace yoke {

// Completes `placed` with the split, the sizes, the budgets and the prediction. Fails with
// InvalidArgument if the model's shape forbids the split that the options name, and otherwise as
// SizePlan does.
absl::StatusOr<v1::Plan> FitModel(const PlanInputs& inputs, const v1::Plan& placed);

// For GPU ranks on which FitModel ran out of memory: the plan if the experts that VRAM lacks room
// for lay in each rank's RAM, and the rest in the file. Returns nothing if even that would not fit.
std::optional<v1::Plan> SpillExperts(const PlanInputs& inputs, const v1::Plan& placed);

}  // namespace yoke

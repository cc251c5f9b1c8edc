// Fits a model onto ranks that are already placed, by the split that is predicted to be fastest.
#pragma once

#include "common/base/status.h"
#include "coordinator/plan/inputs.h"
#include "proto/plan.pb.h"

namespace yoke {

// Completes `placed` with the split, the sizes, the budgets and the prediction. Experts go into
// tiers if the devices cannot hold them beside an ample context. Fails with InvalidArgument if the
// model or the machine forbids what the options name, and otherwise as SizePlan does.
absl::StatusOr<v1::Plan> FitModel(const PlanInputs& inputs, v1::Plan placed);

}  // namespace yoke

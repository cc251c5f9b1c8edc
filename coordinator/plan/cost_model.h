// Predicts how long a plan's steps take, from their bytes, operations, kernels and exchanges.
#pragma once

#include "coordinator/plan/inputs.h"
#include "proto/plan.pb.h"

namespace yoke {

// For a plan that has its split, its sizes and its budgets. The request that is timed depends on
// the model and the options alone, so plans can be compared by it.
v1::Prediction Predict(const PlanInputs& inputs, const v1::Plan& plan);

// Fills in the times of such a plan's `prompt_options`.
void TimePromptOptions(const PlanInputs& inputs, v1::Plan& plan);

}  // namespace yoke

// Predicts how long a plan's steps take, from their bytes, operations, kernels and exchanges.
#pragma once

#include "coordinator/plan/inputs.h"
#include "proto/plan.pb.h"

namespace yoke {

// Plans are judged on an agent's turn: 1,024 new tokens after a conversation of so many times that
// length, and a reply of 512. All three shrink to fit a shorter context.
inline constexpr int kConversationPerPromptToken = 32;

// These need a plan that has its split, its sizes and its budgets.
v1::Prediction Predict(const PlanInputs& inputs, const v1::Plan& plan);
double PredictDecodeSeconds(const PlanInputs& inputs, const v1::Plan& plan, int context);
double PredictPrefillSeconds(const PlanInputs& inputs, const v1::Plan& plan, int tokens);

// Fills in the times of such a plan's `prompt_options`.
void TimePromptOptions(const PlanInputs& inputs, v1::Plan& plan);

}  // namespace yoke

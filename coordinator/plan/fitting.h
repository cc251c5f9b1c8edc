// Fits a model onto ranks that are already placed: settles the context, and then takes the split,
// the shards and the offloading that are predicted to be fastest with it.
#pragma once

#include "common/base/status.h"
#include "coordinator/plan/inputs.h"
#include "proto/plan.pb.h"

namespace yoke {

// Completes `placed` with the split, the sizes, the budgets and the prediction. A context that
// `placed` has is the default if it fits. Fails with
// InvalidArgument if the model or the machine forbids what the options name, and with
// ResourceExhausted, naming the memory that is shortest, if the model does not fit.
absl::StatusOr<v1::Plan> FitModel(const PlanInputs& inputs, v1::Plan placed);

// What the planner minimises: the predicted time of an agent's turn. Offloading counts for a little
// more, since it takes RAM, and its hit rate is only assumed.
inline double CostOf(const v1::Plan& plan) {
  return plan.prediction().request_seconds() * (plan.own_rows() > 0 ? 1.08 : 1);
}

// The context that these ranks offload experts for, rather than go below it.
int ContextFloor(const v1::Plan& placed);

}  // namespace yoke

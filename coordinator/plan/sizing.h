// Fits a model onto ranks that are already placed.
#pragma once

#include "common/architectures/model_spec.h"
#include "common/status.h"
#include "coordinator/plan/options.h"
#include "proto/plan.pb.h"
#include "proto/topology.pb.h"

namespace yoke {

// Completes `placed` with the split, the sizes and the budgets. Fails only with ResourceExhausted,
// naming the memory that is shortest, the bytes needed and the bytes free.
absl::StatusOr<v1::Plan> SizePlan(const v1::Topology& topology, const ModelSpec& model,
                                  const PlanOptions& options, const v1::Plan& placed);

}  // namespace yoke

// The ways in which a plan with an expert cache can run a prompt.
#pragma once

#include "common/base/status.h"
#include "coordinator/plan/inputs.h"
#include "proto/plan.pb.h"

namespace yoke {

// Lists the options of a sized plan, without their times, and gives each cache its first rates.
// Fails with InvalidArgument if the plan lacks the path that --prompt-path names.
absl::Status OfferPromptPaths(const PlanInputs& inputs, v1::Plan& plan);

}  // namespace yoke

// Plans that are simple enough to check by eye.
#pragma once

#include <vector>

#include "common/model/model_spec.h"
#include "proto/plan.pb.h"

namespace yoke::testing {

// Gives each CPU rank a part of everything in proportion to `weights`, as far as the legal cuts
// allow. Experts are cut by columns, or else dealt out whole.
v1::Plan DividedPlan(const ModelSpec& model, const std::vector<int>& weights,
                     bool whole_experts = false);

}  // namespace yoke::testing

// Finds options that would make a model fit, by trying them.
#pragma once

#include <string>

#include "coordinator/plan/inputs.h"
#include "proto/plan.pb.h"

namespace yoke {

// A sentence without its full stop, for a model that does not fit on the ranks of `placed`.
std::string AdviseOnFitting(const PlanInputs& inputs, const v1::Plan& placed);

}  // namespace yoke

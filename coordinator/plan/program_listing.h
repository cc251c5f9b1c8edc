// What `yoke plan --program` prints.
#pragma once

#include <string>

#include "coordinator/plan/inputs.h"
#include "proto/plan.pb.h"

namespace yoke {

// Each rank's ops for one decode step of a finished plan, with their bytes and predicted times.
std::string ListPrograms(const PlanInputs& inputs, const v1::Plan& plan);

}  // namespace yoke

// Guards the planner against a machine that cannot exist.
#pragma once

#include "common/base/status.h"
#include "proto/machine_report.pb.h"

namespace yoke {

// Fails with InvalidArgument, naming the field, on a value out of range or an id that is repeated.
absl::Status CheckBounds(const v1::MachineReport& report);

}  // namespace yoke

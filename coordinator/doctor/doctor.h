// Tests a machine's GPUs, links, NUMA nodes and limits. Library: yoke_doctor.
#pragma once

#include <functional>
#include <string>

#include "common/base/status.h"
#include "coordinator/supervisor/rank_status.h"
#include "proto/machine_report.pb.h"

namespace yoke {

// Runs ranks on `devices`, which is as --devices has it; if it is empty, on each GPU, on the best
// linked pair and on all together. Whatever fails there is a check in the report. This fails only
// for a bad list, or when `cancelled` says so.
absl::StatusOr<v1::MachineReport> ExamineMachine(const v1::Topology& topology,
                                                 const std::string& devices,
                                                 const WorkerOptions& workers = {},
                                                 const std::function<bool()>& cancelled = nullptr);

// The machine, and a line for each check and remedy.
std::string DescribeReport(const v1::MachineReport& report);

}  // namespace yoke

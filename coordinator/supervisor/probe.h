// Tests and measures hardware, in workers that load no model. Library: yoke_supervisor.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "coordinator/supervisor/rank_status.h"
#include "proto/plan.pb.h"
#include "proto/rates.pb.h"

namespace yoke {

struct ProbeReport {
  // An entry for each GPU; for each `numa_node` (which may be -1), as all its ranks' cores read it
  // at once; and, with several ranks, for their sum. Further hosts have those in
  // `joined_hosts`, and the links between hosts are in `network`.
  v1::Rates rates;
  // In WorkerOptions, these spare the next start on those GPUs the failed tries.
  LinkWorkarounds workarounds;
  // What worked only in a lesser way, each with its remedy.
  std::vector<std::string> warnings;
};

// Starts a worker for each rank of `placed`, of which it reads `gpu`, `gpu_uuid`, `numa_node` and
// `cpus`. They open their devices, test their links as at any start, and measure. Returns when they
// are gone and their memory is free. A failure names the device or the links, and any known remedy.
// `cancelled` may be null; it is asked often, and makes this fail with Cancelled.
// With several hosts, `placed` must have its shards. A host that is lost is waited for, and
// `on_absence`, if set, often gets what DescribeAbsentHosts says.
absl::StatusOr<ProbeReport> ProbeRanks(
    const v1::Plan& placed, const WorkerOptions& options = {},
    const std::function<bool()>& cancelled = nullptr,
    const std::function<void(const std::string&)>& on_absence = nullptr);

}  // namespace yoke

// Gathers what a plan depends on: this machine and its measured rates, or a machine in a file.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "common/model/model_spec.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/ram_reservation.h"
#include "coordinator/supervisor/rank_status.h"
#include "coordinator/topology/claims.h"
#include "proto/plan.pb.h"
#include "proto/rates.pb.h"
#include "proto/topology.pb.h"

namespace yoke {

// The hosts of `serve --hosts`. All empty for one host.
struct JoinedHosts {
  std::vector<HostOptions> hosts;        // This one first.
  std::vector<v1::Topology> topologies;  // Of the others.
  std::shared_ptr<RemoteHosts> remote;
  NetworkInterface network;
  std::function<void(const std::string&)> on_absence;  // See ProbeRanks.
};

struct MachinePlan {
  JoinedHosts hosts;
  v1::Topology topology;
  v1::Plan plan;
  v1::Rates rates;  // That a plan to show was made with.
  LinkWorkarounds workarounds;
  Claims claims;  // Keep other instances off the plan's GPUs.
  RamReservation ram;
};

// For `yoke plan`. Rates that cannot be measured are assumed.
absl::StatusOr<MachinePlan> PlanToShow(const ModelSpec& model, const PlanOptions& options,
                                       const MachineOptions& machine);

// Claims the GPUs and RAM. The hardware is probed if rates have anything to decide, or if the plan
// joins several hosts or more than two cards, whose connections take an unknown amount of VRAM. A
// plan that `shares_machine` leaves the other free GPUs their part of the cores and the free RAM.
absl::StatusOr<MachinePlan> PlanToLaunch(const ModelSpec& model, PlanOptions options,
                                         bool shares_machine = false,
                                         const JoinedHosts& hosts = {});

}  // namespace yoke

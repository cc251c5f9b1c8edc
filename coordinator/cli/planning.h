// Gathers what a plan depends on: this machine and its measured rates, or a machine in a file.
#pragma once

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

struct MachinePlan {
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
// joins more than two cards, whose connections take an unknown amount of VRAM. A plan that
// `shares_machine` leaves the other free GPUs their part of the cores and the free RAM.
absl::StatusOr<MachinePlan> PlanToLaunch(const ModelSpec& model, PlanOptions options,
                                         bool shares_machine = false);

}  // namespace yoke

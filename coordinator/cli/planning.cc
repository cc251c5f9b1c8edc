#include "coordinator/cli/planning.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/stop_signals.h"
#include "coordinator/plan/placement.h"
#include "coordinator/plan/planner.h"
#include "coordinator/plan/speeds.h"
#include "coordinator/supervisor/probe.h"
#include "coordinator/topology/discover.h"
#include "coordinator/topology/topology_file.h"

namespace yoke {
namespace {

// On the ranks of `draft`, or on a pair if whether one rank is best depends on the pair's link.
absl::StatusOr<ProbeReport> Measure(const MachinePlan& draft, const ModelSpec& model,
                                    PlanOptions options) {
  v1::Plan placed = draft.plan;
  if (std::exchange(options.auto_ranks, false) && placed.ranks_size() == 1) {
    options.ranks = 2;
    const absl::StatusOr<v1::Plan> pair = MakePlan(draft.topology, model, options);
    if (pair.ok() && ClaimedRanks(draft.topology, *pair) == 0) placed = *pair;
  }
  return ProbeRanks(placed, {}, WasStopped);
}

Claims ClaimGpusOf(const v1::Plan& plan) {
  std::vector<std::string> uuids;
  for (const v1::RankPlan& rank : plan.ranks()) {
    if (rank.gpu() >= 0) uuids.push_back(rank.gpu_uuid());
  }
  return ClaimGpus(uuids);
}

absl::StatusOr<MachinePlan> PlanAndClaim(const ModelSpec& model, const PlanOptions& options) {
  const FileDescriptor turn = options.devices == "cpu" ? FileDescriptor() : AwaitTurnToClaim();
  MachinePlan result;
  ASSIGN_OR_RETURN(result.topology, DiscoverTopology());
  ASSIGN_OR_RETURN(result.plan, MakePlan(result.topology, model, options));
  result.claims = ClaimGpusOf(result.plan);
  return result;
}

}  // namespace

absl::StatusOr<MachinePlan> PlanToShow(const ModelSpec& model, const PlanOptions& options,
                                       const MachineOptions& machine) {
  MachinePlan result;
  if (machine.topology) {
    ASSIGN_OR_RETURN(const v1::MachineReport file,
                     ReadMachineFile(*machine.topology, machine.gpu_mib));
    result.topology = file.topology();
    ASSIGN_OR_RETURN(result.plan, MakePlan(result.topology, model, options, file.rates()));
    return result;
  }
  ASSIGN_OR_RETURN(result.topology, DiscoverTopology());
  ASSIGN_OR_RETURN(result.plan, MakePlan(result.topology, model, options));
  // Measuring would take VRAM and time from the instance that runs there.
  if (ClaimedRanks(result.topology, result.plan) > 0 || options.exact) return result;
  const absl::StatusOr<ProbeReport> probe = Measure(result, model, options);
  RETURN_IF_ERROR(CheckForStop());
  if (!probe.ok()) {
    Warn(absl::StrCat("rates are assumed, since ", probe.status().message()));
    return result;
  }
  for (const std::string& warning : probe->warnings) Warn(warning);
  ASSIGN_OR_RETURN(result.plan, MakePlan(result.topology, model, options, probe->rates));
  return result;
}

absl::StatusOr<MachinePlan> PlanToLaunch(const ModelSpec& model, const PlanOptions& options) {
  ASSIGN_OR_RETURN(MachinePlan result, PlanAndClaim(model, options));
  // Noise in the rates must not change the split of an exact plan.
  const bool rates_decide =
      options.split == "auto" || options.auto_ranks || result.plan.own_rows() > 0;
  if (!rates_decide || options.exact) return result;
  ASSIGN_OR_RETURN(const ProbeReport probe, Measure(result, model, options));
  for (const std::string& warning : probe.warnings) Warn(warning);
  ASSIGN_OR_RETURN(result.plan, MakePlan(result.topology, model, options, probe.rates));
  result.needs_p2p_off = NeedsP2pOff(probe.rates, result.plan);
  if (options.auto_ranks) {  // Only then can rates change the GPUs.
    const FileDescriptor turn = AwaitTurnToClaim();
    result.claims.clear();
    result.claims = ClaimGpusOf(result.plan);
  }
  return result;
}

}  // namespace yoke

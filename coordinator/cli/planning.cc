#include "coordinator/cli/planning.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/arithmetic.h"
#include "common/model/host_ranks.h"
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
  return ProbeRanks(placed,
                    {.skips_direct_path = options.exchange == "nccl",
                     .hosts = draft.hosts.remote,
                     .network = draft.hosts.network},
                    WasStopped, draft.hosts.on_absence);
}

// NCCL takes up to about 360 MiB for each peer, so the plan's allowance is sure to cover only one.
bool JoinsManyCards(const v1::Plan& plan) {
  const std::vector<int> gpus = GpuIndices(plan);
  return std::set(gpus.begin(), gpus.end()).size() > 2 || CountHosts(plan) > 1;
}

// Keeps only what the link test found out.
void ForgetSpeeds(v1::Rates& rates) {
  rates.clear_gpus();
  rates.clear_nodes();
  rates.clear_network();
  rates.clear_control_seconds();
  for (v1::Rates& host : *rates.mutable_joined_hosts()) ForgetSpeeds(host);
  for (v1::ExchangeRates& sums : *rates.mutable_exchanges()) {
    sums.clear_latency_seconds();
    sums.clear_direct_latency_seconds();
    sums.clear_bytes_per_second();
  }
}

FileDescriptor TurnToClaim(const PlanOptions& options) {
  return options.devices == "cpu" ? FileDescriptor() : AwaitTurnToClaim();
}

Claims ClaimGpusOf(const v1::Plan& plan) {
  std::vector<std::string> uuids;
  for (const v1::RankPlan& rank : plan.ranks()) {
    if (rank.gpu() >= 0 && rank.host() == 0) uuids.push_back(rank.gpu_uuid());
  }
  return ClaimGpus(uuids);
}

// The free RAM, divided among the GPUs that no other instance has. None if all are the plan's.
std::optional<int64_t> FairRamMib(const v1::Topology& topology, const v1::Plan& plan) {
  int own = 0;
  int others = 0;
  for (const auto* gpus : {&topology.gpus(), &topology.hidden_gpus()}) {
    for (const v1::Gpu& gpu : *gpus) {
      const bool is_own = std::ranges::count(plan.ranks(), gpu.index(), &v1::RankPlan::gpu) > 0;
      own += is_own ? 1 : 0;
      others += is_own || gpu.claimed() ? 0 : 1;
    }
  }
  if (own == 0 || others == 0) return std::nullopt;
  return std::max<int64_t>(topology.free_ram_bytes() / (own + others) * own / kMib, 1);
}

// May set the RAM of `options`.
absl::StatusOr<MachinePlan> PlanAndClaim(const ModelSpec& model, PlanOptions& options,
                                         const JoinedHosts& hosts) {
  const FileDescriptor turn = TurnToClaim(options);
  MachinePlan result{.hosts = hosts};
  ASSIGN_OR_RETURN(result.topology, DiscoverTopology());
  for (const v1::Topology& other : hosts.topologies) *result.topology.add_joined_hosts() = other;
  ASSIGN_OR_RETURN(result.plan, MakePlan(result.topology, model, options));
  if (options.shares_machine && !options.ram_mib) {
    options.ram_mib = FairRamMib(result.topology, result.plan);
    ASSIGN_OR_RETURN(result.plan, MakePlan(result.topology, model, options));
  }
  result.claims = ClaimGpusOf(result.plan);
  result.ram = RamReservation(result.plan, options.shares_machine);
  return result;
}

}  // namespace

absl::StatusOr<MachinePlan> PlanToShow(const ModelSpec& model, const PlanOptions& options,
                                       const MachineOptions& machine) {
  MachinePlan result;
  if (machine.topology) {
    ASSIGN_OR_RETURN(const v1::MachineReport file,
                     ReadMachineFile(*machine.topology, {machine.gpu_mib, options.ram_mib}));
    result.topology = file.topology();
    result.rates = file.rates();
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
  result.rates = probe->rates;
  ASSIGN_OR_RETURN(result.plan, MakePlan(result.topology, model, options, probe->rates));
  return result;
}

absl::StatusOr<MachinePlan> PlanToLaunch(const ModelSpec& model, PlanOptions options,
                                         bool shares_machine, const JoinedHosts& hosts) {
  options.hosts = hosts.hosts;
  options.shares_machine = shares_machine;
  ASSIGN_OR_RETURN(MachinePlan result, PlanAndClaim(model, options, hosts));
  // Noise in the rates must not change the split of an exact plan.
  const bool rates_decide = !options.exact && (hosts.remote || options.split == "auto" ||
                                               options.auto_ranks || result.plan.own_rows() > 0);
  if (!rates_decide && !JoinsManyCards(result.plan)) return result;
  ASSIGN_OR_RETURN(ProbeReport probe, Measure(result, model, options));
  if (!rates_decide) ForgetSpeeds(probe.rates);
  for (const std::string& warning : probe.warnings) Warn(warning);
  // Rates can change the pools, and with --ranks auto the GPUs, which others may have taken since.
  const FileDescriptor turn = TurnToClaim(options);
  result.claims.clear();
  for (v1::Gpu& gpu : *result.topology.mutable_gpus()) gpu.set_claimed(IsClaimed(gpu.uuid()));
  ASSIGN_OR_RETURN(result.plan, MakePlan(result.topology, model, options, probe.rates));
  result.workarounds = probe.workarounds;
  result.workarounds.p2p_off = NeedsP2pOff(probe.rates, result.plan);
  result.claims = ClaimGpusOf(result.plan);
  result.ram = RamReservation(result.plan, options.shares_machine);
  return result;
}

}  // namespace yoke

#include "coordinator/plan/hosts.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/files/errors.h"
#include "coordinator/plan/gpu_sets.h"
#include "coordinator/plan/placement.h"

namespace yoke {

bool RunsOnCpu(const v1::Topology& topology, const std::string& devices) {
  const bool has_no_card = topology.gpus().empty() && topology.gpu_problems().empty();
  return devices == "cpu" || (devices.empty() && has_no_card);
}

absl::StatusOr<v1::Plan> PlaceOnHost(const v1::Topology& topology, const std::string& devices,
                                     std::optional<int> ranks, bool on_cpus) {
  if (!devices.empty() && (devices == "cpu") != on_cpus) {
    return Invalid("its --devices is %s, but the server runs on %s, and all hosts must do the same",
                   devices, on_cpus ? "the CPU" : "GPUs");
  }
  if (on_cpus) return PlaceCpuRanks(topology, ranks.value_or(1));
  if (!devices.empty()) {
    ASSIGN_OR_RETURN(const GpuList listed, FindGpus(topology, devices));
    return PlaceGpuRanks(topology, listed);
  }
  auto [gpus, left_out] = ChooseGpus(topology);
  std::erase_if(gpus, [](const v1::Gpu* gpu) { return gpu->claimed(); });
  if (std::ssize(gpus) < ranks.value_or(1)) {
    left_out.emplace_back("--devices chooses GPUs, even if another instance uses them");
    return Invalid("it has %d usable GPUs, and needs %d; %s", gpus.size(), ranks.value_or(1),
                   absl::StrJoin(left_out, "; "));
  }
  return PlaceGpuRanks(topology, ranks ? RoomiestSet(gpus, *ranks) : gpus);
}

absl::StatusOr<v1::Plan> PlaceOnHosts(const PlanInputs& inputs) {
  const bool on_cpus = RunsOnCpu(inputs.topology, inputs.options.devices);
  const std::optional<int> wanted = inputs.options.ranks;
  const auto hosts = static_cast<int>(inputs.options.hosts.size());
  v1::Plan plan;
  for (int host = 0; host < hosts; ++host) {
    const auto& [name, devices] = inputs.options.hosts[host];
    std::optional<int> ranks;
    if (wanted) ranks = std::max((*wanted - plan.ranks_size()) / (hosts - host), 1);
    const absl::StatusOr<v1::Plan> own =
        PlaceOnHost(OfHost(inputs.topology, host), devices, ranks, on_cpus);
    if (!own.ok()) return Invalid("host %d (%s): %s", host, name, own.status().message());
    plan.add_hosts(name);
    for (const v1::RankPlan& rank : own->ranks()) (*plan.add_ranks() = rank).set_host(host);
  }
  if (wanted && *wanted != plan.ranks_size()) {
    return Invalid("--ranks is %d, but the hosts' --devices make %d", *wanted, plan.ranks_size());
  }
  if (plan.ranks_size() > kMaxRanks) {
    return Invalid("the hosts have %d GPUs, but a plan has at most %d ranks (--ranks, --devices)",
                   plan.ranks_size(), kMaxRanks);
  }
  return plan;
}

std::string DescribeHostOf(const v1::Plan& plan, const v1::RankPlan& rank) {
  if (rank.host() >= plan.hosts_size()) return "";
  return absl::StrFormat("host %d (%s), ", rank.host(), plan.hosts(rank.host()));
}

}  // namespace yoke

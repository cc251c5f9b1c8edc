#include "coordinator/topology/discover.h"

#include <algorithm>
#include <cstdlib>

#include "coordinator/topology/claims.h"
#include "coordinator/topology/gpus.h"
#include "coordinator/topology/hwloc_machine.h"
#include "coordinator/topology/system_files.h"

namespace yoke {
namespace {

void AddNodes(const HwlocMachine& machine, const std::string& root, v1::Topology& topology) {
  const std::optional<int64_t> process_free = ProcessFreeBytes(root);
  int64_t free_bytes = 0;
  for (v1::NumaNode& node : machine.Nodes()) {
    if (machine.AllowsMemoryOf(node.id())) {
      // A kernel without NUMA has no file for the one node that hwloc shows.
      node.set_free_bytes(
          NodeFreeBytes(root, node.id()).value_or(process_free.value_or(node.free_bytes())));
    } else {
      node.set_memory_forbidden(NodeFreeBytes(root, node.id()) > 0);
    }
    free_bytes += node.free_bytes();
    *topology.add_nodes() = std::move(node);
  }
  topology.set_free_ram_bytes(std::min(free_bytes, process_free.value_or(free_bytes)));
}

// A cgroup's limit is this process's own, so claims count only against the machine's RAM.
void LeaveClaimedRam(const std::string& root, v1::Topology& topology) {
  const std::map<int, int64_t> claims = ClaimedRam(root);
  int64_t left_bytes = 0;
  for (const v1::NumaNode& node : topology.nodes()) left_bytes += node.free_bytes();
  for (const auto& [id, bytes] : claims) {
    left_bytes -= bytes;
    for (v1::NumaNode& node : *topology.mutable_nodes()) {
      if (node.id() == id) node.set_free_bytes(std::max<int64_t>(node.free_bytes() - bytes, 0));
    }
  }
  topology.set_free_ram_bytes(std::clamp<int64_t>(left_bytes, 0, topology.free_ram_bytes()));
}

}  // namespace

TopologySources TopologySources::Host() {
  TopologySources sources;
  if (const char* list = std::getenv("CUDA_VISIBLE_DEVICES")) sources.visible_devices = list;
  sources.cuda_architectures = YOKE_CUDA_ARCHITECTURES;
  return sources;
}

absl::StatusOr<v1::Topology> DiscoverTopology(const TopologySources& sources) {
  ASSIGN_OR_RETURN(const HwlocMachine machine, HwlocMachine::Host(sources.hwloc_synthetic));
  v1::Topology topology;
  AddNodes(machine, sources.root, topology);
  LeaveClaimedRam(sources.root, topology);
  topology.set_cpu_quota(CpuQuota(sources.root).value_or(0));
  topology.set_memory_policy(MemoryPolicy(sources.root));
  topology.set_numa_balancing(IsNumaBalancing(sources.root));
  DiscoverGpus(sources, topology);
  return topology;
}

}  // namespace yoke

#include "coordinator/topology/discover.h"

#include <hwloc.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <map>
#include <memory>
#include <set>

#include "common/affinity.h"
#include "coordinator/topology/gpus.h"
#include "coordinator/topology/system_files.h"

namespace yoke {
namespace {

using Machine = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;

absl::StatusOr<Machine> LoadMachine(const std::string& synthetic) {
  const auto failure = [] { return absl::ErrnoToStatus(errno, "hwloc cannot read this machine"); };
  hwloc_topology_t raw = nullptr;
  if (hwloc_topology_init(&raw) != 0) return failure();
  Machine machine(raw, hwloc_topology_destroy);
  if (!synthetic.empty() && hwloc_topology_set_synthetic(raw, synthetic.c_str()) != 0) {
    return failure();
  }
  // A cpuset may allow a node's cores but not its memory, and hwloc would then drop the node.
  if (hwloc_topology_set_flags(raw, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED) != 0 ||
      hwloc_topology_load(raw) != 0) {
    return failure();
  }
  return machine;
}

std::vector<hwloc_obj_t> ObjectsOf(hwloc_topology_t machine, hwloc_obj_type_t type) {
  std::vector<hwloc_obj_t> objects;
  for (hwloc_obj_t object = nullptr;
       (object = hwloc_get_next_obj_by_type(machine, type, object)) != nullptr;) {
    objects.push_back(object);
  }
  return objects;
}

// The first allowed hardware thread of each core.
std::vector<hwloc_obj_t> CoreThreads(hwloc_topology_t machine) {
  const std::vector<int> affinity =
      hwloc_topology_is_thissystem(machine) != 0 ? AllowedCpus() : std::vector<int>();
  std::vector<hwloc_obj_t> threads;
  std::set<hwloc_obj_t> cores;
  for (hwloc_obj_t thread : ObjectsOf(machine, HWLOC_OBJ_PU)) {
    const int cpu = static_cast<int>(thread->os_index);
    if (hwloc_bitmap_isset(hwloc_topology_get_allowed_cpuset(machine), cpu) == 0) continue;
    if (!affinity.empty() && !std::ranges::binary_search(affinity, cpu)) continue;
    hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(machine, HWLOC_OBJ_CORE, thread);
    if (core == nullptr || cores.insert(core).second) threads.push_back(thread);
  }
  return threads;
}

// Memory without cores of its own is listed after the node that has them, or higher up.
int NodeOf(hwloc_obj_t object) {
  while (object->memory_first_child == nullptr) object = object->parent;
  while (object->type != HWLOC_OBJ_NUMANODE) object = object->memory_first_child;
  return static_cast<int>(object->os_index);
}

void AddNodes(hwloc_topology_t machine, const std::string& root, v1::Topology& topology) {
  const std::optional<int64_t> process_free = ProcessFreeBytes(root);
  std::map<int, v1::NumaNode> nodes;
  for (hwloc_obj_t thread : CoreThreads(machine)) {
    const bool near_memory =
        thread->nodeset != nullptr && hwloc_bitmap_iszero(thread->nodeset) == 0;
    const int node = near_memory ? NodeOf(thread)
                                 : hwloc_bitmap_first(hwloc_topology_get_topology_nodeset(machine));
    nodes[node].add_cpus(static_cast<int>(thread->os_index));
  }
  for (hwloc_obj_t object : ObjectsOf(machine, HWLOC_OBJ_NUMANODE)) {
    const int id = static_cast<int>(object->os_index);
    if (hwloc_bitmap_isset(hwloc_topology_get_allowed_nodeset(machine), id) == 0) continue;
    // A kernel without NUMA has no file for the one node that hwloc shows.
    const auto installed = static_cast<int64_t>(object->attr->numanode.local_memory);
    nodes[id].set_free_bytes(NodeFreeBytes(root, id).value_or(process_free.value_or(installed)));
  }
  int64_t free_bytes = 0;
  for (auto& [id, node] : nodes) {
    node.set_id(id);
    free_bytes += node.free_bytes();
    *topology.add_nodes() = node;
  }
  topology.set_free_ram_bytes(std::min(free_bytes, process_free.value_or(free_bytes)));
}

}  // namespace

TopologySources TopologySources::Host() {
  TopologySources sources;
  if (const char* list = std::getenv("CUDA_VISIBLE_DEVICES")) sources.visible_devices = list;
  sources.built_with_cuda = YOKE_BUILT_WITH_CUDA != 0;
  return sources;
}

absl::StatusOr<v1::Topology> DiscoverTopology(const TopologySources& sources) {
  ASSIGN_OR_RETURN(const Machine machine, LoadMachine(sources.hwloc_synthetic));
  v1::Topology topology;
  AddNodes(machine.get(), sources.root, topology);
  topology.set_cpu_quota(CpuQuota(sources.root).value_or(0));
  DiscoverGpus(sources, topology);
  return topology;
}

}  // namespace yoke

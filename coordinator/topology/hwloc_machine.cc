#include "coordinator/topology/hwloc_machine.h"

#include <algorithm>
#include <cerrno>
#include <map>
#include <set>

#include "common/base/affinity.h"

namespace yoke {
namespace {

void ReadDistances(hwloc_topology_t machine, std::map<int, v1::NumaNode>& nodes) {
  unsigned count = 1;
  hwloc_distances_s* matrix = nullptr;
  if (hwloc_distances_get_by_type(machine, HWLOC_OBJ_NUMANODE, &count, &matrix,
                                  HWLOC_DISTANCES_KIND_MEANS_LATENCY, 0) != 0 ||
      count == 0) {
    return;
  }
  const auto id = [&](unsigned index) { return static_cast<int>(matrix->objs[index]->os_index); };
  for (unsigned from = 0; from < matrix->nbobjs; ++from) {
    for (unsigned to = 0; to < matrix->nbobjs; ++to) {
      if (from == to) continue;
      (*nodes[id(from)].mutable_distances())[id(to)] =
          static_cast<int>(matrix->values[from * matrix->nbobjs + to]);
    }
  }
  hwloc_distances_release(machine, matrix);
}

}  // namespace

HwlocMachine::HwlocMachine() : topology_(nullptr, hwloc_topology_destroy) {
  hwloc_topology_t raw = nullptr;
  YOKE_CHECK(hwloc_topology_init(&raw) == 0);
  topology_.reset(raw);
}

bool HwlocMachine::Load() {
  // A cpuset may allow a node's cores but not its memory, and hwloc would then drop the node.
  return hwloc_topology_set_flags(get(), HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED) == 0 &&
         hwloc_topology_load(get()) == 0;
}

absl::StatusOr<HwlocMachine> HwlocMachine::Host(const std::string& synthetic) {
  HwlocMachine machine;
  if ((synthetic.empty() || hwloc_topology_set_synthetic(machine.get(), synthetic.c_str()) == 0) &&
      machine.Load()) {
    return machine;
  }
  return absl::ErrnoToStatus(errno, "hwloc cannot read this machine");
}

absl::StatusOr<HwlocMachine> HwlocMachine::FromXml(const std::string& xml) {
  HwlocMachine machine;
  if (hwloc_topology_set_io_types_filter(machine.get(), HWLOC_TYPE_FILTER_KEEP_ALL) == 0 &&
      hwloc_topology_set_xmlbuffer(machine.get(), xml.c_str(), static_cast<int>(xml.size() + 1)) ==
          0 &&
      machine.Load()) {
    return machine;
  }
  return absl::InvalidArgumentError("hwloc cannot read this XML");
}

std::vector<hwloc_obj_t> HwlocMachine::Objects(hwloc_obj_type_t type) const {
  std::vector<hwloc_obj_t> objects;
  for (hwloc_obj_t object = nullptr;
       (object = hwloc_get_next_obj_by_type(get(), type, object)) != nullptr;) {
    objects.push_back(object);
  }
  return objects;
}

// The first allowed hardware thread of each core.
std::vector<hwloc_obj_t> HwlocMachine::CoreThreads() const {
  const std::vector<int> affinity =
      hwloc_topology_is_thissystem(get()) != 0 ? AllowedCpus() : std::vector<int>();
  std::vector<hwloc_obj_t> threads;
  std::set<hwloc_obj_t> cores;
  for (hwloc_obj_t thread : Objects(HWLOC_OBJ_PU)) {
    const int cpu = static_cast<int>(thread->os_index);
    if (hwloc_bitmap_isset(hwloc_topology_get_allowed_cpuset(get()), cpu) == 0) continue;
    if (!affinity.empty() && !std::ranges::binary_search(affinity, cpu)) continue;
    hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(get(), HWLOC_OBJ_CORE, thread);
    if (core == nullptr || cores.insert(core).second) threads.push_back(thread);
  }
  return threads;
}

bool HwlocMachine::AllowsMemoryOf(int node) const {
  return node >= 0 && hwloc_bitmap_isset(hwloc_topology_get_allowed_nodeset(get()), node) != 0;
}

std::vector<v1::NumaNode> HwlocMachine::Nodes() const {
  std::map<int, v1::NumaNode> by_id;
  for (hwloc_obj_t thread : CoreThreads()) {
    by_id[NodeOf(thread)].add_cpus(static_cast<int>(thread->os_index));
  }
  for (hwloc_obj_t object : Objects(HWLOC_OBJ_NUMANODE)) {
    const int id = static_cast<int>(object->os_index);
    const auto installed = static_cast<int64_t>(object->attr->numanode.local_memory);
    by_id[id].set_free_bytes(AllowsMemoryOf(id) ? installed : 0);
  }
  ReadDistances(get(), by_id);
  std::vector<v1::NumaNode> nodes;
  for (auto& [id, node] : by_id) {
    node.set_id(id);
    nodes.push_back(std::move(node));
  }
  return nodes;
}

// Memory without cores of its own is listed after the node that has them, or higher up.
int NodeOf(hwloc_obj_t object) {
  while (object != nullptr && object->memory_first_child == nullptr) object = object->parent;
  while (object != nullptr && object->type != HWLOC_OBJ_NUMANODE) {
    object = object->memory_first_child;
  }
  return object == nullptr ? -1 : static_cast<int>(object->os_index);
}

}  // namespace yoke

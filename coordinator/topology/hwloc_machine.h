// A machine as hwloc sees it, whether this one or one in a file.
#pragma once

#include <hwloc.h>

#include <memory>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "proto/topology.pb.h"

namespace yoke {

class HwlocMachine {
 public:
  // This machine's processors and memory, or those that `synthetic` describes if it is not empty.
  static absl::StatusOr<HwlocMachine> Host(const std::string& synthetic);
  // With its PCI devices. hwloc trusts the text, and may crash on it.
  static absl::StatusOr<HwlocMachine> FromXml(const std::string& xml);

  hwloc_topology_t get() const { return topology_.get(); }
  std::vector<hwloc_obj_t> Objects(hwloc_obj_type_t type) const;

  bool AllowsMemoryOf(int node) const;
  // In order of id, with the allowed cores. `free_bytes` is all the memory of an allowed node.
  std::vector<v1::NumaNode> Nodes() const;

 private:
  HwlocMachine();

  bool Load();
  std::vector<hwloc_obj_t> CoreThreads() const;

  std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)> topology_;
};

// The id of the NUMA node nearest to a processor or a group of them, or -1 if it has none.
int NodeOf(hwloc_obj_t object);

}  // namespace yoke

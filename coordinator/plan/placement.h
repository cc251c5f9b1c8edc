// Gives ranks their devices, cores and NUMA nodes.
#pragma once

#include <vector>

#include "proto/plan.pb.h"
#include "proto/topology.pb.h"

namespace yoke {

// Points into a topology. A GPU may appear more than once.
using GpuList = std::vector<const v1::Gpu*>;

// The cores that this process can keep busy.
int UsableCores(const v1::Topology& topology);

// Each returns a plan that has only ranks, with `gpu`, `gpu_uuid`, `numa_node` and `cpus` set. No
// core is shared unless there are more ranks than cores. The topology must have a core.
v1::Plan PlaceGpuRanks(const v1::Topology& topology, const GpuList& gpus);
v1::Plan PlaceCpuRanks(const v1::Topology& topology, int ranks);

}  // namespace yoke

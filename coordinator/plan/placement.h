// Gives ranks their devices, cores and NUMA nodes.
#pragma once

#include <vector>

#include "coordinator/topology/links.h"
#include "proto/plan.pb.h"

namespace yoke {

// The cores that this process may run on, and those that its quota lets it keep busy.
int CountCores(const v1::Topology& topology);
int UsableCores(const v1::Topology& topology);

// Each returns a plan that has only ranks, with `gpu`, `gpu_uuid`, `numa_node` and `cpus` set. No
// core is shared unless there are more ranks than cores, and together they get no more cores than
// a CPU quota keeps busy. The topology must have a core.
v1::Plan PlaceCpuRanks(const v1::Topology& topology, int ranks);
// The ranks divide all cores of their GPUs' nodes, unless the instance `shares_machine` or another
// has claimed a GPU. Then every GPU of the machine has its own cores, whether or not it is in
// `gpus`, so that instances keep apart without knowing each other's plans.
v1::Plan PlaceGpuRanks(const v1::Topology& topology, const GpuList& gpus,
                       bool shares_machine = false);

inline bool OnGpus(const v1::Plan& plan) { return plan.ranks(0).gpu() >= 0; }

int CoresOf(const v1::RankPlan& rank);

// Each rank's GPU, or -1.
std::vector<int> GpuIndices(const v1::Plan& plan);

// The number of ranks whose GPU another instance uses.
int ClaimedRanks(const v1::Topology& topology, const v1::Plan& plan);

}  // namespace yoke

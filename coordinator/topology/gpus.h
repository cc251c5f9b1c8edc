// The GPU half of discovery.
#pragma once

#include "coordinator/topology/discover.h"

namespace yoke {

// Fills in `gpus`, `hidden_gpus`, `links` and `gpu_problems`.
void DiscoverGpus(const TopologySources& sources, v1::Topology& topology);

}  // namespace yoke

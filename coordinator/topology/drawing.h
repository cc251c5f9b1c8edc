// A machine as text for people.
#pragma once

#include <string>
#include <vector>

#include "proto/topology.pb.h"

namespace yoke {

// The nodes with their GPUs, and the links. `rank_gpus` has the GPU of each rank to point out.
std::string DrawMachine(const v1::Topology& topology, const std::vector<int>& rank_gpus = {});

}  // namespace yoke

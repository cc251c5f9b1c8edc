// A worker's CPU and NUMA affinity.
#pragma once

#include <string>
#include <vector>

namespace yoke {

struct Affinity {
  std::vector<int> cpus;  // One for each compute thread; -1 where pinning was refused.
  std::vector<std::string> warnings;
};

// Confines the calling thread to `cpus`, and its memory to `numa_node` unless that is negative.
// Later threads inherit both, so call it first. Whatever the system refuses becomes a warning.
Affinity SetAffinity(const std::vector<int>& cpus, int numa_node);

}  // namespace yoke

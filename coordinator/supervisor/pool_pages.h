// Where the kernel has put the pages of a worker's pools.
#pragma once

#include <istream>
#include <map>
#include <vector>

#include "coordinator/supervisor/rank_status.h"

namespace yoke {

// For each pool, its pages by NUMA node, from the text of the worker's /proc/PID/numa_maps.
std::vector<std::map<int, int64_t>> CountPoolPages(std::istream& numa_maps,
                                                   const std::vector<PoolRange>& pools);

}  // namespace yoke

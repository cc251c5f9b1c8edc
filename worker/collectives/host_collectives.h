// Keeps the exchanges within one host off the network.
#pragma once

#include <memory>
#include <vector>

#include "worker/collectives/collectives.h"

namespace yoke {

// `hosts` has each host's ranks. `all` joins all ranks. `local` joins those of this rank's host,
// numbered from 0, and is null if it has no other. The result takes exchanges with groups, which
// those two need not, and leaves the other hosts out of a gather within one.
std::unique_ptr<Collectives> MakeHostCollectives(std::vector<Interval> hosts, int rank,
                                                 std::unique_ptr<Collectives> all,
                                                 std::unique_ptr<Collectives> local);

}  // namespace yoke

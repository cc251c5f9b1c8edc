// Exchanges between CPU ranks on several hosts, over Gloo's TCP transport.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "worker/collectives/collectives.h"

namespace yoke {

// Takes the addresses at which this rank listens for each rank, and returns those at which each
// rank listens for this one. Its own entry is empty in both.
using AddressExchange = std::function<std::vector<std::string>(const std::vector<std::string>&)>;

// Listens only on the numeric `address`, and blocks until all ranks have connected. Reductions add
// the ranks in order, so they give the same bits as through shared memory. No wait has a deadline.
absl::StatusOr<std::unique_ptr<Collectives>> MakeGlooCollectives(const std::string& address,
                                                                 int rank, int ranks,
                                                                 const AddressExchange& exchange);

}  // namespace yoke

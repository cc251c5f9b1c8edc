// Finds the network that joins two hosts.
#pragma once

#include <string>

#include "common/base/status.h"
#include "coordinator/supervisor/rank_status.h"

namespace yoke {

// This machine's name, fit for a message.
std::string OwnHostname();

// The numeric address of `host`, which is IPv4 if it has one, as for a Listener. Fails with
// Unavailable, since a name may come into being later.
absl::StatusOr<std::string> ResolveHost(const std::string& host);

// The interface from which this host reaches `address`, which may be its own. Sends nothing.
absl::StatusOr<NetworkInterface> InterfaceTowards(const std::string& address);

}  // namespace yoke

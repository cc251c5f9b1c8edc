// The other hosts of a plan, as the supervisor sees them. coordinator/cluster implements this.
#pragma once

#include <string>
#include <string_view>

#include "coordinator/supervisor/rank_server.h"
#include "coordinator/supervisor/rank_status.h"

namespace yoke {

// One supervisor at a time may have workers on the hosts. Any thread may call any method, and none
// waits for the network.
class RemoteHosts {
 public:
  virtual ~RemoteHosts() = default;

  // As in "host 1 (box2 at 10.0.0.2)".
  virtual std::string NameOf(int host) const = 0;
  virtual bool IsConnected(int host) const = 0;
  virtual int NewestHost() const = 0;  // The last to have joined.

  // Sends away for good the host that got the last StartWorkers in that place, if it is still here.
  virtual void Dismiss(int host, std::string_view reason) = 0;

  // Each host starts the workers of its ranks. `receiver` gets their messages, and an Exit for a
  // worker that ends, or whose host is or becomes disconnected. It must not call this object.
  // Returns the assignment's plan, with the devices that the hosts have now.
  virtual v1::Plan StartWorkers(const internal::Assignment& assignment,
                                const LinkWorkarounds& workarounds,
                                RankServer::Receiver receiver) = 0;

  // To every worker. Does nothing after StopWorkers.
  virtual void Send(const internal::Command& command) = 0;

  // Returns when `receiver` will not be called again. A host starts no worker until these are gone.
  virtual void StopWorkers() = 0;
};

}  // namespace yoke

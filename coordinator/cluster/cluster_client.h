// A joining host's connection to its coordinator.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "coordinator/api/listener.h"
#include "coordinator/cluster/cluster_key.h"
#include "coordinator/cluster/relay.h"

namespace yoke {

// One attempt to join. Each failure is Unavailable if another attempt may succeed.
class ClusterClient {
 public:
  // Looks the name up, but does not connect yet.
  static absl::StatusOr<std::unique_ptr<ClusterClient>> Make(const HostAndPort& coordinator,
                                                             const ClusterKey& key);

  virtual ~ClusterClient() = default;

  virtual absl::StatusOr<internal::ModelNames> GetModel() = 0;

  struct Host {
    LocalModel& model;
    v1::Topology topology;
    std::string devices;
    std::function<absl::Status()> check_for_stop;  // Asked often. Its failure is returned.
    std::function<void(std::string_view)> log;
  };

  // Offers the host, and runs its workers on this thread for as long as the connection lasts.
  // Returns why it has ended, when they are gone.
  virtual absl::Status Join(const Host& host) = 0;
};

}  // namespace yoke

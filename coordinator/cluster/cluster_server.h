// The coordinator's port for the other hosts. Library: yoke_cluster.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "coordinator/cluster/cluster_key.h"
#include "coordinator/cluster/roster.h"

namespace yoke {

struct ClusterServerOptions {
  std::string address;  // HOST:PORT.
  int hosts = 2;        // With this one.
  ClusterKey key;
  std::chrono::milliseconds silence_limit{};  // After which a host counts as lost.
  std::function<void(std::string_view)> log;
};

// Lets in only hosts that prove the key, and that have this version of Yoke and the same weights.
// Any thread may call any method.
class ClusterServer {
 public:
  static absl::StatusOr<std::unique_ptr<ClusterServer>> Start(ClusterServerOptions options);

  virtual ~ClusterServer() = default;  // Drops the hosts, which then end their workers.

  // In numbers, with the port that was picked.
  virtual const std::string& address() const = 0;

  // Hosts are told to try again later until this is called.
  virtual void SetModel(internal::ModelNames names, internal::ModelFingerprint fingerprint) = 0;

  virtual const std::shared_ptr<Roster>& roster() const = 0;

  // The interface of `address`, or if that is a wildcard, the one that leads to `peer_address`.
  virtual absl::StatusOr<NetworkInterface> FindInterface(const std::string& peer_address) const = 0;
};

}  // namespace yoke

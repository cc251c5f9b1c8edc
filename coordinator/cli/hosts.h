// What `yoke serve --hosts` adds to a start: the cluster's port, and the wait for the other hosts.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "coordinator/cli/loading.h"
#include "coordinator/cluster/cluster_server.h"

namespace yoke {

// From `file`, or else from systemd's credential.
absl::StatusOr<ClusterKey> ChooseClusterKey(const std::optional<std::string>& file);

// Null for one host. Fails if an option cannot work with several.
absl::StatusOr<std::shared_ptr<ClusterServer>> OpenCluster(const ModelOptions& options,
                                                           const ServeOptions& serve);

// Waits until all hosts of `options.cluster` have joined with `model`, which `options` name as the
// user did. Returns Cancelled soon after a stop signal.
absl::StatusOr<JoinedHosts> AwaitHosts(const ModelOptions& options, const ModelSpec& model,
                                       const ProgressReport& report);

}  // namespace yoke

// Connects a rank to the others: on GPUs by NCCL, and by a direct link within a host; on CPUs by
// shared memory within a host, and by Gloo between hosts.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "proto/worker.pb.h"
#include "worker/collectives/fast_path.h"

namespace yoke {

// Publishes this rank's values, and blocks until it can return those of all ranks, by rank.
using Meeting = std::function<std::vector<internal::Rendezvous>(const std::vector<std::string>&)>;

// Every rank calls it, and it tests the links too. It sets `collectives` even if that test fails,
// since unwinding a broken link could block, and hold up the failure's report.
// The report is empty if no direct link was tried.
absl::StatusOr<FastPathReport> ConnectRanks(const internal::Assignment& assignment, int rank,
                                            Backend& backend, const Meeting& meet,
                                            std::unique_ptr<Collectives>& collectives);

}  // namespace yoke

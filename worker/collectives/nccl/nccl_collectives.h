// Collectives between GPUs, through NCCL. Built only with YOKE_CUDA.
#pragma once

#include <memory>
#include <string>

#include "worker/collectives/collectives.h"

namespace yoke {

// The bytes by which ranks find each other. Rank 0 makes them, and the coordinator relays them.
absl::StatusOr<std::string> MakeNcclId();

// Whether the driver offers the calling thread's device direct access to another visible one.
bool HasPeerAccess();

// Blocks until all ranks have called it, each from the thread that made its CUDA `backend`. Destroy
// the back end first: NCCL waits for the graphs that hold its exchanges.
absl::StatusOr<std::unique_ptr<Collectives>> MakeNcclCollectives(const std::string& id, int rank,
                                                                 int ranks, Backend& backend);

}  // namespace yoke

// Collectives that the GPUs of one host run by themselves, through each other's VRAM or through
// page-locked RAM. Built only with YOKE_CUDA.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "kernels/cuda/exchange/mailboxes.h"
#include "worker/collectives/collectives.h"

namespace yoke {

// Where a rank reads and writes, as in cuda::Mailboxes. No outboxes mean that the inbox is shared.
struct DirectRoute {
  Buffer inbox;
  std::vector<Buffer> outboxes;
};

// All ranks pass a descriptor of one file, which memfd_create made for them and nobody has written
// to. The caller keeps `fd`.
absl::StatusOr<DirectRoute> RouteThroughRam(int fd, int ranks, Backend& backend);

// A route through peer memory takes two steps. The first gives `route` its inbox, and returns the
// CUDA IPC handle by which the other ranks' processes open that.
absl::StatusOr<std::string> OfferInbox(DirectRoute& route, int ranks, Backend& backend);
// The second is taken for each of their handles. It fails without peer-to-peer access.
absl::Status OpenOutbox(DirectRoute& route, const std::string& handle);

// For up to kMaxDirectRanks ranks, each with a CUDA `backend`. Sums add the ranks in order.
// Every exchange makes all ranks meet, so a send is possible only if there are just two. A kernel
// that waits longer than `timeout` fails the link.
absl::StatusOr<std::unique_ptr<Collectives>> MakeDirectLink(DirectRoute route, int rank, int ranks,
                                                            Backend& backend,
                                                            std::chrono::seconds timeout);

}  // namespace yoke

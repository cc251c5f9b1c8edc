// Two ranks as two threads, each with a part of one GPU's multiprocessors, and a direct link
// between them. See UsePartOfCard for what they must not do while a kernel waits.
#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "worker/collectives/collectives.h"

namespace yoke::testing {

struct PairOptions {
  bool has_peer_access = false;   // The link then lies in VRAM, and otherwise in page-locked RAM.
  int first_multiprocessors = 0;  // Of rank 0, or 0 for half.
  std::chrono::seconds timeout{5};
};

struct PairRank {
  int rank = 0;
  std::unique_ptr<Collectives> link;  // Its kernels are loaded.
  std::unique_ptr<Backend> backend;
  std::function<void()> meet;  // Blocks until the other rank calls it too, or has ended.
};

// Calls `body` on each rank's thread, and returns the first failure. Fails with NotFound if there
// is no GPU, or if CUDA cannot divide it.
absl::Status OnCardPair(const PairOptions& options,
                        const std::function<absl::Status(PairRank&)>& body);

}  // namespace yoke::testing

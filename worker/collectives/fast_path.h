// Tries direct links beside NCCL at start, and sends small exchanges by the fastest that works.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "worker/collectives/collectives.h"

namespace yoke {

// A link that has every exchange but the send, among at most four ranks.
struct LinkCandidate {
  std::string name;  // As in "through peer memory".
  absl::StatusOr<std::unique_ptr<Collectives>> link;
};

// Alike on all ranks, but for the wording of the warnings.
struct FastPathReport {
  // Of an all-reduce of one row. The second is 0 if no candidate is used.
  double usual_seconds = 0;
  double direct_seconds = 0;
  std::vector<std::string> warnings;
};

struct FastPathTrial {
  Backend& backend;
  int rank = 0;
  int ranks = 0;
  // Ranks on one GPU take turns, so their times show its scheduler and not the links. They use the
  // first candidate that works.
  bool shares_device = false;
  // For a candidate to give right values, and to be timed. It is then aborted.
  std::chrono::milliseconds deadline = std::chrono::seconds(4);
};

// Every rank calls it, with candidates of the same names. A candidate is used only if all ranks
// could open it, got right values from it in time, and found it faster than `collectives`, which is
// then replaced by one that chooses between the two for each exchange. Fails only if `collectives`
// or the back end does.
absl::StatusOr<FastPathReport> AddFastPath(std::unique_ptr<Collectives>& collectives,
                                           std::vector<LinkCandidate> candidates,
                                           const FastPathTrial& trial);

}  // namespace yoke

// Follows the ranks' test of their links, and decides what a failed one leads to.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "common/status.h"
#include "coordinator/supervisor/rank_status.h"
#include "proto/plan.pb.h"

namespace yoke {

// IOMMU or ACS settings can break peer-to-peer access that the driver advertises, so that exchanges
// hang or give wrong numbers. GPU ranks therefore get a second try without it.
class LinkTrial {
 public:
  using Duration = std::chrono::steady_clock::duration;

  LinkTrial(const v1::Plan& plan, const WorkerOptions& options);

  // Whether workers are to be started without peer-to-peer access.
  bool p2p_off() const { return p2p_off_; }

  void NoteBegun(int rank) { stages_[rank] = Stage::kTesting; }
  void NotePassed(int rank) { stages_[rank] = Stage::kPassed; }
  bool is_testing(int rank) const { return stages_[rank] == Stage::kTesting; }

  // Fails at the deadline. Time counts only once every rank has begun.
  absl::Status Wait(Duration elapsed);

  // After the test failed with `cause`: begins the second try and returns a warning, or else fails
  // with the remedy.
  absl::StatusOr<std::string> Retry(const absl::Status& cause);

 private:
  enum class Stage : uint8_t { kOpeningDevice, kTesting, kPassed };

  std::string gpus_;  // As in "0, 2". Empty for CPU ranks.
  bool p2p_off_;
  Duration limit_;
  Duration waited_{};
  std::vector<Stage> stages_;
};

}  // namespace yoke

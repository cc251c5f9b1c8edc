// Follows the ranks' test of their links, and decides what a failed one leads to.
#pragma once

#include <chrono>
#include <map>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "coordinator/supervisor/rank_status.h"
#include "proto/plan.pb.h"
#include "proto/worker.pb.h"

namespace yoke {

// IOMMU or ACS settings can break peer-to-peer access that the driver advertises, so that exchanges
// hang or give wrong numbers. With several drivers, NCCL fails or crashes while it allocates host
// buffers. GPU ranks therefore get a further try without each, the likelier cause first.
class LinkTrial {
 public:
  using Duration = std::chrono::steady_clock::duration;

  LinkTrial(const v1::Plan& plan, const WorkerOptions& options);

  // Of the present try, and what those change in a worker's environment.
  const LinkWorkarounds& workarounds() const { return workarounds_; }
  std::map<std::string, std::string> Environment() const;

  void Note(int rank, const internal::LinkTest& test);
  bool is_testing(int rank) const { return stages_[rank] == Stage::kTesting; }

  // Fails at the deadline. Time counts only once every rank has begun, and anew from each
  // measurement that follows the test, so that a busy machine is not taken for a broken link.
  absl::Status Wait(Duration elapsed);

  // After the test failed with `cause`: begins another try and returns a warning, or else fails
  // with the remedy.
  absl::StatusOr<std::string> Retry(const absl::Status& cause);

  // Begins the present try again, with new workers.
  void Restart();

 private:
  enum class Stage : uint8_t { kOpeningDevice, kTesting, kPassed };

  std::string gpus_;  // As in "0, 2". Empty for CPU ranks.
  bool has_hosts_;
  LinkWorkarounds workarounds_;
  bool has_peer_access_ = false;
  Duration limit_;
  Duration waited_{};
  std::vector<Stage> stages_;
};

}  // namespace yoke

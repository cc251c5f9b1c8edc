// The worker processes of the ranks that run on this host, and their streams.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "common/program/tensor_view.h"
#include "coordinator/supervisor/child_process.h"
#include "coordinator/supervisor/link_trial.h"
#include "coordinator/supervisor/rank_server.h"

namespace yoke {

// For the thread that starts it, which must outlive the workers: the kernel kills them when it
// ends.
class HostWorkers {
 public:
  // `host` is this one's number in the assignment's plan.
  static absl::StatusOr<std::unique_ptr<HostWorkers>> Start(internal::Assignment assignment,
                                                            int host, const WorkerOptions& options,
                                                            const LinkTrial& links,
                                                            RankServer::Receiver receiver);

  Interval ranks() const { return ranks_; }
  // Call these two only before End.
  int pid(int rank) const { return processes_[rank - ranks_.begin]->pid(); }
  std::optional<internal::Exit> PollExit(int rank);

  // To every worker. Never blocks, and any thread may call it, even after End.
  void Send(internal::Command command);

  // A worker exits when its stream ends, which lets a profiler or a sanitizer finish its report.
  void CloseStreams() { server_->Close(); }

  // Kills the workers that have not exited after `patience`, and waits until they have released
  // their memory, unless `is_stopping`. The receiver is not called afterwards.
  void End(std::chrono::milliseconds patience, const std::function<bool()>& is_stopping);

 private:
  Interval ranks_;
  std::unique_ptr<RankServer> server_;
  std::vector<std::unique_ptr<ChildProcess>> processes_;
};

// For workers to leave their exchanges and exit, once they are told that another has failed.
inline constexpr std::chrono::milliseconds kTimeToAbort{200};

}  // namespace yoke

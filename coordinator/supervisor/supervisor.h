// Starts a worker for each rank of a plan, watches them, and ends them all together.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "common/base/blocking_queue.h"
#include "coordinator/supervisor/host_workers.h"
#include "coordinator/supervisor/link_trial.h"
#include "coordinator/supervisor/rank_status.h"
#include "coordinator/supervisor/report_merger.h"

namespace yoke {

// All but `pulse` must be set. They are called from the supervisor's threads, and must not block.
struct SupervisorEvents {
  std::function<void(std::string)> warning;  // Once for each text.
  std::function<void()> ready;
  std::function<void(internal::StepReport)> report;
  std::function<void(absl::Status)> failure;  // The last event, when the workers are gone.
  std::function<void()> pulse;                // Each time that all workers have been heard again.
  // At the fault of ranks that were ready, since `failure` may be long in coming. Optional.
  std::function<void(absl::Status)> stops_serving;
};

class Supervisor {
 public:
  // Returns at once. A failure to start is an event like any other. With an empty `model_path`
  // the workers only measure their rates, and rehearse steps. Until the ranks are ready, another
  // host is no cause of failure: one that is absent is waited for, and so is the successor of one
  // whose workers keep failing.
  Supervisor(std::string model_path, v1::Plan plan, WorkerOptions options, SupervisorEvents events);
  ~Supervisor() { Stop(); }

  // Sends `step` to every rank, without blocking. Call it only after `ready`.
  void Send(internal::Step step);

  // Any thread may call it.
  std::vector<RankStatus> ranks() const;

  // Returns when the workers are gone and no event will follow.
  void Stop();

  // Call these only after Stop. The rates are by rank.
  const std::vector<v1::Rates>& rates() const { return rates_; }
  const LinkWorkarounds& workarounds() const { return links_.workarounds(); }
  // Whether the failure was that a worker was killed or frozen, which a step seldom brings about.
  bool failed_from_outside() const { return fault_ && fault_->origin >= Origin::kOutside; }
  // Whether it was that another host left or fell silent.
  bool failed_by_absence() const { return fault_ && fault_->origin == Origin::kAbsence; }
  // Sends away the host that the failure points to. Returns false if that is this one.
  bool DismissSuspect(const absl::Status& failure);

 private:
  using Clock = std::chrono::steady_clock;

  struct Letter {
    int rank = 0;
    std::optional<internal::WorkerMessage> message;  // None when the stream has ended.
  };

  struct Worker {
    Clock::duration silence{};
    bool was_heard = false;  // Since the last pulse.
    bool has_loaded = false;
  };

  enum class Origin : uint8_t { kWork, kCrash, kLinks, kOutside, kAbsence };

  // One rank's failure soon makes the others fail. So each fault waits a while for a likelier
  // cause to show, and the one that needs the least patience is reported.
  struct Fault {
    absl::Status status;
    Clock::duration patience{};
    Origin origin = Origin::kWork;
    int rank = 0;
    Clock::duration age{};
  };

  void Run();
  absl::Status RunWorkers();
  bool FailedInLinkTest() const;
  int HostAtFault() const { return fault_ ? plan_.ranks(fault_->rank).host() : 0; }
  absl::Status PrepareRetry(const absl::Status& cause);
  void NoteFailedStart(int host, const absl::Status& cause);
  bool AwaitHosts();
  absl::Status StartWorkers();
  absl::Status Watch();
  void Read(const Letter& letter);
  void NoteHeard(int rank);
  void NoteProgress(int rank, const internal::Heartbeat& heartbeat);
  void NoteLoaded(int rank);
  void NoteReady(int rank, const internal::Ready& ready);
  void NoteExit(int rank, const internal::Exit& exit);
  void NoteFailure(int rank, const internal::Failure& failure);
  std::chrono::milliseconds SilenceLimit(bool ready) const;
  void BlameSilence(int rank, std::chrono::milliseconds limit);
  void CheckHealth(Clock::duration elapsed);
  void Blame(int rank, absl::StatusCode code, const std::string& what, Clock::duration patience,
             Origin origin = Origin::kWork);
  void EndWorkers(bool failed);
  void SendToAll(internal::Command command);

  const std::string model_path_;
  v1::Plan plan_;  // Changes only while no worker can report.
  const WorkerOptions options_;
  const SupervisorEvents events_;

  ReportMerger reports_;
  std::unique_ptr<HostWorkers> local_;  // Set before `ready`.
  BlockingQueue<Letter> inbox_;
  std::atomic<bool> stopping_ = false;
  std::atomic<int64_t> steps_sent_ = 0;
  std::atomic<int64_t> steps_reported_ = 0;

  mutable std::mutex mutex_;
  std::vector<RankStatus> ranks_;  // Written under `mutex_`, and only by `thread_`.

  // Only `thread_` uses these.
  std::vector<Worker> workers_;
  LinkTrial links_;
  std::vector<v1::Rates> rates_;
  std::set<std::string> warnings_;
  std::optional<Fault> fault_;
  Clock::duration stall_{};
  int64_t steps_seen_ = 0;
  bool is_ready_ = false;
  std::map<int, int> failed_starts_;  // By host.

  // Starts the workers and outlives them: the kernel kills them when their starting thread ends.
  std::thread thread_;
};

}  // namespace yoke

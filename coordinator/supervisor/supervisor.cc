#include "coordinator/supervisor/supervisor.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/model/host_ranks.h"
#include "coordinator/supervisor/launch.h"
#include "coordinator/supervisor/remote_hosts.h"

namespace yoke {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kTick{250};
constexpr milliseconds kTickAfterFault{10};
constexpr milliseconds kTickForHosts{50};

// A worker that reports an error then waits to be killed, so a death is always a first cause.
constexpr milliseconds kNoPatience{0};
// But whether it died in the link test shows only in messages that may still be on their way.
constexpr milliseconds kPatienceForLastMessages{90};
constexpr milliseconds kPatienceForOwnError{100};
constexpr milliseconds kPatienceForClosedStream{2000};
constexpr milliseconds kPatienceForFailedExchange{3000};

constexpr milliseconds kTimeToExit{3000};

constexpr milliseconds kLongestBeat{1000};
constexpr int kBeatsInSilenceLimit = 5;

constexpr int kMostFailedStarts = 3;

double InSeconds(milliseconds time) { return std::chrono::duration<double>(time).count(); }

}  // namespace

Supervisor::Supervisor(std::string model_path, v1::Plan plan, WorkerOptions options,
                       SupervisorEvents events)
    : model_path_(std::move(model_path)),
      plan_(std::move(plan)),
      options_(std::move(options)),
      events_(std::move(events)),
      reports_(plan_,
               [this](internal::StepReport report) {
                 ++steps_reported_;
                 events_.report(std::move(report));
               }),
      links_(plan_, options_),
      rates_(plan_.ranks_size()) {
  for (const v1::RankPlan& rank : plan_.ranks()) {
    ranks_.push_back({.total_bytes = rank.memory().weight_bytes()});
  }
  thread_ = std::thread(&Supervisor::Run, this);
}

void Supervisor::Send(internal::Step step) {
  internal::Command command;
  *command.mutable_step() = std::move(step);
  ++steps_sent_;
  SendToAll(std::move(command));
}

void Supervisor::SendToAll(internal::Command command) {
  if (options_.hosts) options_.hosts->Send(command);
  local_->Send(std::move(command));
}

std::vector<RankStatus> Supervisor::ranks() const {
  const std::lock_guard lock(mutex_);
  return ranks_;
}

void Supervisor::Stop() {
  stopping_ = true;
  inbox_.Close();
  if (thread_.joinable()) thread_.join();
}

void Supervisor::Run() {
  absl::Status status = RunWorkers();
  while (!status.ok() && !is_ready_ && (HostAtFault() > 0 || FailedInLinkTest())) {
    status = PrepareRetry(status);
    if (!status.ok()) break;
    status = RunWorkers();
  }
  if (!status.ok()) events_.failure(std::move(status));
}

bool Supervisor::FailedInLinkTest() const {
  return fault_ && (fault_->origin == Origin::kLinks ||
                    (fault_->origin == Origin::kCrash && links_.is_testing(fault_->rank)));
}

// A GPU that hangs in an exchange is freed only by ending its process, so a retry has new workers.
absl::Status Supervisor::PrepareRetry(const absl::Status& cause) {
  absl::StatusOr<std::string> remedy = cause;
  if (FailedInLinkTest()) remedy = links_.Retry(cause);
  if (remedy.ok()) {
    events_.warning(*std::move(remedy));
  } else if (HostAtFault() == 0) {
    return remedy.status();
  } else if (!failed_by_absence()) {
    NoteFailedStart(HostAtFault(), remedy.status());
  }
  links_.Restart();
  fault_.reset();
  stall_ = {};
  while (inbox_.TryPop()) {
  }
  const std::lock_guard lock(mutex_);
  for (RankStatus& rank : ranks_) rank.loaded_bytes = 0;
  return absl::OkStatus();
}

void Supervisor::NoteFailedStart(int host, const absl::Status& cause) {
  if (++failed_starts_[host] < kMostFailedStarts) {
    events_.warning(absl::StrFormat("%s; starting the ranks again", cause.message()));
    return;
  }
  failed_starts_.erase(host);
  links_ = LinkTrial(plan_, options_);  // Its successor may need no workaround.
  DismissSuspect(cause);
}

bool Supervisor::DismissSuspect(const absl::Status& failure) {
  int host = HostAtFault();
  // A link has two ends, and the others have passed this test before.
  if (host == 0 && options_.hosts && FailedInLinkTest()) host = options_.hosts->NewestHost();
  if (host == 0) return false;
  options_.hosts->Dismiss(host, absl::StrFormat("its ranks keep failing: %s", failure.message()));
  return true;
}

absl::Status Supervisor::RunWorkers() {
  if (!AwaitHosts()) return absl::OkStatus();
  absl::Status status = StartWorkers();
  if (status.ok()) {
    const CoreCourtesy courtesy(PlacementOnHost(plan_, 0));
    status = Watch();
  }
  if (!status.ok() && is_ready_ && events_.stops_serving) events_.stops_serving(status);
  EndWorkers(/*failed=*/!status.ok());
  return status;
}

// Returns false if it is stopped first.
bool Supervisor::AwaitHosts() {
  for (; options_.hosts && !stopping_; inbox_.PopWithin(kTickForHosts)) {
    if (events_.pulse) events_.pulse();  // No worker is left to show that this process is alive.
    const std::lock_guard lock(mutex_);
    for (int rank = RanksOfHost(plan_, 0).end; rank < plan_.ranks_size(); ++rank) {
      const int host = plan_.ranks(rank).host();
      ranks_[rank].absent_host =
          options_.hosts->IsConnected(host) ? "" : options_.hosts->NameOf(host);
    }
    if (DescribeAbsentHosts(ranks_).empty()) break;
  }
  return !stopping_;
}

absl::Status Supervisor::StartWorkers() {
  const auto receive = [this](int rank, std::optional<internal::WorkerMessage> message) {
    // Reports are the hot path, and need nothing of the supervisor's thread.
    if (message && message->has_report()) {
      reports_.Add(rank, std::move(*message->mutable_report()));
    } else {
      inbox_.Push({rank, std::move(message)});
    }
  };
  internal::Assignment assignment;
  assignment.set_model_path(model_path_);
  assignment.set_mmproj_path(options_.mmproj_path);
  assignment.set_skips_direct_path(options_.skips_direct_path);
  *assignment.mutable_plan() = plan_;
  if (options_.earlier_expert_uses) {
    const std::vector<int64_t> uses = options_.earlier_expert_uses();
    assignment.mutable_popularity()->Add(uses.begin(), uses.end());
  }
  const milliseconds beat =
      std::min(kLongestBeat, SilenceLimit(/*ready=*/true) / kBeatsInSilenceLimit);
  assignment.set_heartbeat_milliseconds(static_cast<int>(beat.count()));

  ASSIGN_OR_RETURN(local_, HostWorkers::Start(assignment, /*host=*/0, options_, links_, receive));
  if (options_.hosts) {
    plan_ = options_.hosts->StartWorkers(assignment, links_.workarounds(), receive);
  }
  workers_.resize(plan_.ranks_size());
  const std::lock_guard lock(mutex_);
  for (int rank = 0; rank < local_->ranks().end; ++rank) {
    ranks_[rank].pid = local_->pid(rank);
  }
  return absl::OkStatus();
}

absl::Status Supervisor::Watch() {
  for (Clock::time_point last = Clock::now(); !stopping_;) {
    const std::optional<Letter> letter = inbox_.PopWithin(fault_ ? kTickAfterFault : kTick);
    // Time in which this process was itself suspended is not the workers' fault.
    const Clock::time_point now = Clock::now();
    CheckHealth(std::min<Clock::duration>(now - last, 2 * kTick));
    last = now;
    if (letter) Read(*letter);
    if (fault_ && fault_->age >= fault_->patience) return fault_->status;
  }
  return absl::OkStatus();
}

void Supervisor::Read(const Letter& letter) {
  const int rank = letter.rank;
  if (!letter.message) {
    Blame(rank, absl::StatusCode::kUnavailable, "closed its connection", kPatienceForClosedStream);
    return;
  }
  NoteHeard(rank);
  const internal::WorkerMessage& message = *letter.message;
  if (message.has_heartbeat()) {
    NoteProgress(rank, message.heartbeat());
  } else if (message.has_rendezvous()) {
    internal::Command command;
    *command.mutable_rendezvous() = message.rendezvous();
    SendToAll(std::move(command));
  } else if (message.has_exit()) {
    NoteExit(rank, message.exit());
  } else if (message.has_warning()) {
    if (warnings_.insert(message.warning()).second) events_.warning(message.warning());
  } else if (message.has_link_test()) {
    links_.Note(rank, message.link_test());
  } else if (message.has_loaded()) {
    NoteLoaded(rank);
  } else if (message.has_ready()) {
    NoteReady(rank, message.ready());
  } else if (message.has_failure()) {
    NoteFailure(rank, message.failure());
  }
}

void Supervisor::NoteHeard(int rank) {
  workers_[rank].silence = {};
  workers_[rank].was_heard = true;
  if (!events_.pulse || !std::ranges::all_of(workers_, &Worker::was_heard)) return;
  for (Worker& worker : workers_) worker.was_heard = false;
  events_.pulse();
}

void Supervisor::NoteExit(int rank, const internal::Exit& exit) {
  if (exit.lost_host()) {
    fault_.reset();  // This explains whatever else has gone wrong.
    Blame(rank, absl::StatusCode::kUnavailable, exit.description(), kNoPatience, Origin::kAbsence);
    return;
  }
  Blame(rank, absl::StatusCode::kUnavailable, exit.description(),
        is_ready_ ? kNoPatience : kPatienceForLastMessages,
        exit.was_killed() ? Origin::kOutside : Origin::kCrash);
}

void Supervisor::NoteFailure(int rank, const internal::Failure& failure) {
  const auto code = static_cast<absl::StatusCode>(failure.code());
  // These are how an exchange fails when a peer has left it.
  const bool may_be_an_echo =
      code == absl::StatusCode::kAborted || code == absl::StatusCode::kUnavailable;
  const bool is_of_links = links_.is_testing(rank) && code != absl::StatusCode::kResourceExhausted;
  Blame(rank, code, "failed: " + failure.message(),
        may_be_an_echo ? kPatienceForFailedExchange : kPatienceForOwnError,
        is_of_links ? Origin::kLinks : Origin::kWork);
}

void Supervisor::NoteProgress(int rank, const internal::Heartbeat& heartbeat) {
  if (options_.on_expert_uses && !heartbeat.expert_uses().empty()) {
    options_.on_expert_uses({heartbeat.expert_uses().begin(), heartbeat.expert_uses().end()});
  }
  const std::lock_guard lock(mutex_);
  ranks_[rank].locked_bytes = heartbeat.locked_bytes();
  if (heartbeat.loaded_bytes() <= ranks_[rank].loaded_bytes) return;
  stall_ = {};
  ranks_[rank].loaded_bytes = heartbeat.loaded_bytes();
  ranks_[rank].total_bytes = heartbeat.total_bytes();
}

void Supervisor::NoteLoaded(int rank) {
  workers_[rank].has_loaded = true;
  if (!std::ranges::all_of(workers_, &Worker::has_loaded)) return;
  internal::Command command;
  command.mutable_loaded();
  SendToAll(std::move(command));
}

void Supervisor::NoteReady(int rank, const internal::Ready& ready) {
  rates_[rank] = ready.rates();
  stall_ = {};
  {
    const std::lock_guard lock(mutex_);
    ranks_[rank].ready = true;
    for (const internal::PoolRange& pool : ready.pools()) {
      ranks_[rank].pools.push_back({pool.name(), pool.address(), pool.bytes()});
    }
    ranks_[rank].loaded_bytes = ranks_[rank].total_bytes;
  }
  if (fault_ || !std::ranges::all_of(ranks_, &RankStatus::ready)) return;
  is_ready_ = true;
  for (Worker& worker : workers_) worker.silence = {};  // The limit is a shorter one from now on.
  events_.ready();
}

milliseconds Supervisor::SilenceLimit(bool ready) const {
  return ready ? std::min(options_.silence_limit, options_.serving_silence_limit)
               : options_.silence_limit;
}

void Supervisor::BlameSilence(int rank, milliseconds limit) {
  Blame(rank, absl::StatusCode::kDeadlineExceeded,
        absl::StrFormat("has sent no heartbeat for %g s", InSeconds(limit)), kNoPatience,
        plan_.ranks(rank).host() > 0 ? Origin::kAbsence : Origin::kOutside);
}

void Supervisor::CheckHealth(Clock::duration elapsed) {
  const milliseconds silence_limit = SilenceLimit(is_ready_);
  const milliseconds stall_limit =
      is_ready_ ? std::min(options_.stall_limit, options_.step_limit) : options_.stall_limit;
  if (fault_) fault_->age += elapsed;
  for (int rank = 0; rank < std::ssize(workers_); ++rank) {
    Worker& worker = workers_[rank];
    worker.silence += elapsed;
    if (const auto exit = rank < local_->ranks().end ? local_->PollExit(rank) : std::nullopt) {
      NoteExit(rank, *exit);
    } else if (worker.silence > silence_limit) {
      BlameSilence(rank, silence_limit);
    }
  }

  if (const absl::Status late = links_.Wait(elapsed); !late.ok() && !fault_) {
    // This deadline may come before a frozen host's own.
    for (int rank = local_->ranks().end; rank < std::ssize(workers_); ++rank) {
      if (workers_[rank].silence > options_.link_limit / 2) {
        BlameSilence(rank, options_.link_limit / 2);
      }
    }
    if (!fault_) fault_ = Fault{.status = late, .origin = Origin::kLinks};
  }

  const int64_t reported = steps_reported_;
  const bool has_work = !is_ready_ || steps_sent_ > reported;
  const bool has_moved = std::exchange(steps_seen_, reported) != reported;
  stall_ = has_work && !has_moved ? stall_ + elapsed : Clock::duration();
  if (!fault_ && stall_ > stall_limit) {
    const auto [loaded, total] = LoadedAndTotalBytes(ranks_);
    fault_ = Fault{absl::DeadlineExceededError(absl::StrFormat(
        "the ranks have made no progress for %g s, %s", InSeconds(stall_limit),
        is_ready_ ? absl::StrFormat("in step %d", reported)
                  : absl::StrFormat("after loading %d of %d bytes", loaded, total)))};
  }
}

void Supervisor::Blame(int rank, absl::StatusCode code, const std::string& what,
                       Clock::duration patience, Origin origin) {
  if (fault_ && fault_->patience <= patience) return;
  const int gpu = plan_.ranks(rank).gpu();
  const int host = plan_.ranks(rank).host();
  const std::string message = absl::StrFormat(
      "the worker of rank %d (%s, %s) %s", rank, gpu < 0 ? "CPU" : absl::StrFormat("GPU %d", gpu),
      host > 0 ? options_.hosts->NameOf(host) : absl::StrFormat("process %d", ranks_[rank].pid),
      what);
  fault_ = Fault{absl::Status(code, message), patience, origin, rank};
}

void Supervisor::EndWorkers(bool failed) {
  if (is_ready_ && failed) {
    internal::Command command;
    command.mutable_abort();
    SendToAll(std::move(command));
  }
  if (options_.hosts) options_.hosts->StopWorkers();
  if (is_ready_ && !failed) local_->CloseStreams();
  const milliseconds patience = !is_ready_ ? kNoPatience : failed ? kTimeToAbort : kTimeToExit;
  if (local_) local_->End(patience, [this] { return stopping_.load(); });
  workers_.clear();
  const std::lock_guard lock(mutex_);
  for (RankStatus& rank : ranks_) {
    rank.pid = 0;
    rank.ready = false;
    rank.pools.clear();
    rank.locked_bytes = 0;
  }
}

}  // namespace yoke

#include "coordinator/supervisor/supervisor.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/file_descriptor.h"
#include "coordinator/supervisor/launch.h"

namespace yoke {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kTick{250};
constexpr milliseconds kTickAfterFault{10};

// A worker that reports an error then waits to be killed, so a death is always a first cause.
constexpr milliseconds kNoPatience{0};
// But whether it died in the link test shows only in messages that may still be on their way.
constexpr milliseconds kPatienceForLastMessages{90};
constexpr milliseconds kPatienceForOwnError{100};
constexpr milliseconds kPatienceForClosedStream{2000};
constexpr milliseconds kPatienceForFailedExchange{3000};

constexpr milliseconds kTimeToExit{3000};
constexpr milliseconds kTimeToAbort{200};
constexpr milliseconds kTimeToDie{30000};

constexpr milliseconds kLongestBeat{1000};
constexpr int kBeatsInSilenceLimit = 5;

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
  SendFrom(0, std::move(command));
}

void Supervisor::SendFrom(int first_rank, internal::Command command) {
  const auto shared = std::make_shared<const internal::Command>(std::move(command));
  for (int rank = first_rank; rank < plan_.ranks_size(); ++rank) server_->Send(rank, shared);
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
  while (!status.ok() && FailedInLinkTest()) {
    status = PrepareRetry(status);
    if (status.ok()) status = RunWorkers();
  }
  if (!status.ok()) events_.failure(std::move(status));
}

bool Supervisor::FailedInLinkTest() const {
  return fault_ && (fault_->origin == Origin::kLinks ||
                    (fault_->origin == Origin::kCrash && links_.is_testing(fault_->rank)));
}

// A GPU that hangs in an exchange is freed only by ending its process, so a retry has new workers.
absl::Status Supervisor::PrepareRetry(const absl::Status& cause) {
  fault_.reset();
  stall_ = {};
  while (inbox_.TryPop()) {
  }
  ASSIGN_OR_RETURN(std::string warning, links_.Retry(cause));
  events_.warning(std::move(warning));
  const std::lock_guard lock(mutex_);
  for (RankStatus& rank : ranks_) rank.loaded_bytes = 0;
  return absl::OkStatus();
}

absl::Status Supervisor::RunWorkers() {
  absl::Status status = StartWorkers();
  if (status.ok()) {
    const CoreCourtesy courtesy(plan_);
    status = Watch();
  }
  if (!status.ok() && is_ready_ && events_.stops_serving) events_.stops_serving(status);
  EndWorkers(/*failed=*/!status.ok());
  return status;
}

absl::Status Supervisor::StartWorkers() {
  ASSIGN_OR_RETURN(const std::string program,
                   options_.program.empty() ? FindWorkerProgram() : options_.program);
  const auto receive = [this](int rank, std::optional<internal::WorkerMessage> message) {
    // Reports are the hot path, and need nothing of the supervisor's thread.
    if (message && message->has_report()) {
      reports_.Add(rank, std::move(*message->mutable_report()));
    } else {
      inbox_.Push({rank, std::move(message)});
    }
  };
  ASSIGN_OR_RETURN(server_, RankServer::Start(plan_.ranks_size(), receive));

  const FileDescriptor shared(memfd_create("yoke-exchange", MFD_CLOEXEC));
  if (shared.get() < 0) return absl::ErrnoToStatus(errno, "cannot make the ranks' shared memory");

  internal::Command command;
  command.mutable_assignment()->set_model_path(model_path_);
  command.mutable_assignment()->set_mmproj_path(options_.mmproj_path);
  *command.mutable_assignment()->mutable_plan() = plan_;
  command.mutable_assignment()->set_shared_memory_fd(kInheritedFd);
  if (options_.transfer_buffers_fd >= 0) {
    command.mutable_assignment()->set_transfer_buffers_fd(kInheritedFd + 1);
  }
  if (options_.earlier_expert_uses) {
    const std::vector<int64_t> uses = options_.earlier_expert_uses();
    command.mutable_assignment()->mutable_popularity()->Add(uses.begin(), uses.end());
  }
  const milliseconds beat =
      std::min(kLongestBeat, SilenceLimit(/*ready=*/true) / kBeatsInSilenceLimit);
  command.mutable_assignment()->set_heartbeat_milliseconds(static_cast<int>(beat.count()));
  SendFrom(0, std::move(command));

  for (int rank = 0; rank < plan_.ranks_size(); ++rank) {
    Launch launch = WorkerLaunch(program, server_->address(), plan_, rank);
    launch.shared_fd = shared.get();
    launch.second_fd = options_.transfer_buffers_fd;
    launch.environment.merge(links_.Environment());
    ASSIGN_OR_RETURN(std::unique_ptr<ChildProcess> process, ChildProcess::Start(launch));
    const std::lock_guard lock(mutex_);
    ranks_[rank].pid = process->pid();
    workers_.push_back({.process = std::move(process)});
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
  } else if (message.has_nccl_id()) {
    internal::Command command;
    command.set_nccl_id(message.nccl_id());
    SendFrom(1, std::move(command));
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
  SendFrom(0, std::move(command));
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

void Supervisor::CheckHealth(Clock::duration elapsed) {
  const milliseconds silence_limit = SilenceLimit(is_ready_);
  const milliseconds stall_limit =
      is_ready_ ? std::min(options_.stall_limit, options_.step_limit) : options_.stall_limit;
  if (fault_) fault_->age += elapsed;
  for (int rank = 0; rank < std::ssize(workers_); ++rank) {
    Worker& worker = workers_[rank];
    worker.silence += elapsed;
    if (const std::optional<std::string>& ending = worker.process->Poll()) {
      Blame(rank, absl::StatusCode::kUnavailable, *ending,
            is_ready_ ? kNoPatience : kPatienceForLastMessages,
            worker.process->was_killed() ? Origin::kOutside : Origin::kCrash);
    } else if (worker.silence > silence_limit) {
      Blame(rank, absl::StatusCode::kDeadlineExceeded,
            absl::StrFormat("has sent no heartbeat for %g s", InSeconds(silence_limit)),
            kNoPatience, Origin::kOutside);
    }
  }

  if (const absl::Status late = links_.Wait(elapsed); !late.ok() && !fault_) {
    fault_ = Fault{.status = late, .origin = Origin::kLinks};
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
  const std::string message =
      absl::StrFormat("the worker of rank %d (%s, process %d) %s", rank,
                      gpu < 0 ? "CPU" : absl::StrFormat("GPU %d", gpu), ranks_[rank].pid, what);
  fault_ = Fault{absl::Status(code, message), patience, origin, rank};
}

void Supervisor::EndWorkers(bool failed) {
  if (is_ready_) {
    if (failed) {
      internal::Command command;
      command.mutable_abort();
      SendFrom(0, std::move(command));
    } else {
      // A worker exits when its stream ends, which lets a profiler or a sanitizer finish its
      // report.
      server_->Close();
    }
    const Clock::time_point deadline = Clock::now() + (failed ? kTimeToAbort : kTimeToExit);
    for (Worker& worker : workers_) {
      worker.process->AwaitExit(std::chrono::duration_cast<milliseconds>(deadline - Clock::now()));
    }
  }
  for (Worker& worker : workers_) worker.process->Kill();
  // A killed worker keeps its VRAM while it unlocks its pools, and its successor needs that VRAM.
  const Clock::time_point deadline = Clock::now() + kTimeToDie;
  for (Worker& worker : workers_) {
    while (!stopping_ && !worker.process->Poll() && Clock::now() < deadline) {
      worker.process->AwaitExit(kTimeToAbort);
    }
  }
  workers_.clear();
  if (server_) server_->Close();
  const std::lock_guard lock(mutex_);
  for (RankStatus& rank : ranks_) {
    rank.pid = 0;
    rank.ready = false;
    rank.pools.clear();
    rank.locked_bytes = 0;
  }
}

}  // namespace yoke

#include "coordinator/engine/engine.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/blocking_queue.h"
#include "coordinator/engine/mask_threads.h"
#include "coordinator/scheduler/scheduler.h"
#include "coordinator/scheduler/validation.h"
#include "coordinator/supervisor/supervisor.h"

namespace yoke {
namespace {

using Clock = std::chrono::steady_clock;

// Ranks that stay up this long, and answer whatever they are asked, are in no crash loop.
constexpr std::chrono::seconds kSoundTime{60};

// How long a stop waits for conversations to be written, which is well within systemd's patience.
constexpr std::chrono::seconds kFlushTime{20};

// One thread owns the scheduler. Clients, the supervisor and the mask threads reach it by posting
// tasks. A supervisor's failure is its last event, so no task of old ranks comes after those of new
// ones.
class ThreadedEngine final : public Engine {
 public:
  explicit ThreadedEngine(EngineOptions options)
      : options_(std::move(options)),
        limits_(SchedulerLimits::For(options_.plan)),
        file_watch_(options_.model_files),
        scheduler_(limits_,
                   {options_.plan.prompt_options().begin(), options_.plan.prompt_options().end()},
                   options_.on_request_end, options_.disk.get()),
        mask_threads_([this, tasks = tasks_](TokenMask mask) {
          tasks->Push(
              [this, mask = std::move(mask)]() mutable { scheduler_.SetMask(std::move(mask)); });
        }),
        supervisor_(StartRanks(options_.workers)),
        thread_(&ThreadedEngine::Run, this) {}

  ~ThreadedEngine() override { Stop(); }

  absl::Status WaitUntilReady() override {
    std::unique_lock lock(mutex_);
    state_changed_.wait(lock,
                        [this] { return status_.state == EngineState::kReady || has_ended(); });
    if (status_.state == EngineState::kStopped) return absl::CancelledError("Yoke was stopped");
    return status_.failure;
  }

  absl::StatusOr<RequestId> Submit(TokenRequest request, TokenSink sink) override {
    RETURN_IF_ERROR(ValidateRequest(request, limits_.vocabulary, limits_.context));
    const std::lock_guard lock(mutex_);
    if (has_ended() || is_stopping_) return Refusal();
    // Paused requests wait for their own clients, and must not keep others out.
    const int waiting = open_requests_ - status_.scheduler.paused - limits_.slots;
    if (options_.max_queue && waiting >= *options_.max_queue) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "the queue is full, with %d requests waiting (--max-queue); try again shortly",
          *options_.max_queue));
    }
    const RequestId id = next_id_++;
    tasks_->Push([this, id, request = std::move(request), sink = Held(std::move(sink))]() mutable {
      scheduler_.Add(id, std::move(request), std::move(sink));
    });
    ++open_requests_;
    return id;
  }

  void Cancel(RequestId id) override {
    tasks_->Push([this, id] { scheduler_.Cancel(id); });
  }

  void SetPaused(RequestId id, bool paused) override {
    tasks_->Push([this, id, paused] { scheduler_.SetPaused(id, paused); });
  }

  EngineStatus status() const override {
    const std::lock_guard lock(mutex_);
    EngineStatus status = status_;
    status.ranks = supervisor_->ranks();
    return status;
  }

  void Stop() override {
    std::call_once(joined_, [this] {
      if (!StartFlush()) MoveTo(EngineState::kStopped);
      thread_.join();
    });
  }

 private:
  using Task = std::function<void()>;

  // What the present ranks have done, which tells a crash loop from faults that come apart.
  struct UsefulWork {
    bool gave_output = false;
    bool ended_a_request = false;
  };

  struct HeldUpdate {
    std::shared_ptr<TokenSink> sink;
    TokenUpdate update;
  };

  // Updates wait for Publish, so the status and the queue's count never lag behind what a client
  // has seen.
  TokenSink Held(TokenSink sink) {
    return [this, sink = std::make_shared<TokenSink>(std::move(sink))](TokenUpdate update) {
      const bool has_output = !update.tokens.empty() || !update.prompt_scores.empty();
      work_.gave_output |= has_output;
      // A stop string or a tool call ends a reply by cancelling it.
      work_.ended_a_request |=
          update.ending == Ending::kCancelled ? work_.gave_output : update.ending && has_output;
      held_.push_back({sink, std::move(update)});
    };
  }

  std::unique_ptr<Supervisor> StartRanks(WorkerOptions workers) {
    if (options_.disk) workers.transfer_buffers_fd = options_.disk->buffers_fd();
    SupervisorEvents events;
    events.warning = [this](std::string text) {
      tasks_->Push([this, text = std::move(text)] {
        if (options_.on_warning && warnings_.insert(text).second) options_.on_warning(text);
      });
    };
    events.ready = [this] { tasks_->Push([this] { NoteReady(); }); };
    events.report = [this](internal::StepReport report) {
      tasks_->Push([this, report = std::move(report)] {
        if (!RequireSameFiles(file_watch_.CheckOpenFiles())) return;
        const absl::Status status = scheduler_.Report(report);
        if (!status.ok()) MoveTo(EngineState::kFailed, status);
      });
    };
    events.stops_serving = [this](const absl::Status& fault) {
      tasks_->Push([this, fault] {
        uptime_ = Clock::now() - ready_since_;
        NoteRecovering(fault);
      });
    };
    events.failure = [this](const absl::Status& fault) {
      tasks_->Push([this, fault] {
        const absl::Status status = Recover(fault);
        if (!status.ok()) MoveTo(EngineState::kFailed, status);
      });
    };
    events.pulse = [this] {
      tasks_->Push([this] {
        ++pulses_;
        RequireSameFiles(file_watch_.CheckOpenFiles());
      });
    };
    return std::make_unique<Supervisor>(options_.model_path, options_.plan, std::move(workers),
                                        std::move(events));
  }

  bool RequireSameFiles(const absl::Status& check) {
    if (check.ok()) return true;
    MoveTo(EngineState::kFailed,
           {check.code(),
            absl::StrFormat(
                "the model's files have changed, so Yoke stops rather than mix weights: %s",
                check.message())});
    return false;
  }

  void NoteReady() {
    if (!RequireSameFiles(file_watch_.CheckPaths())) return;
    ready_since_ = Clock::now();
    if (Publish() == EngineState::kRecovering) Tell("the ranks are back, and requests resume");
    MoveTo(EngineState::kReady);
  }

  // Starts new ranks in place of those that have failed, or says why that is of no use.
  absl::Status Recover(const absl::Status& fault) {
    if (!RequireSameFiles(file_watch_.CheckPaths())) return fault;
    if (Publish() != EngineState::kRecovering || options_.max_restarts == 0) return fault;
    supervisor_->Stop();
    const bool from_outside = supervisor_->failed_from_outside();
    const UsefulWork work = std::exchange(work_, {});
    const Scheduler::Fault record = scheduler_.StartOver(fault, from_outside);
    if (record.convicted) {
      Tell(absl::StrFormat("request %d is given up, since it makes the workers fail",
                           *record.convicted));
    }

    const bool were_sound =
        std::exchange(uptime_, {}) >= kSoundTime && (work.gave_output || !record.was_busy);
    if (work.ended_a_request || (from_outside && work.gave_output) || were_sound) {
      restarts_in_a_row_ = 0;
    }
    // Ending the server would not cure another host, which may go and come as often as it likes.
    if (!supervisor_->failed_by_absence() && ++restarts_in_a_row_ > options_.max_restarts) {
      if (!supervisor_->DismissSuspect(fault)) {
        return {fault.code(),
                absl::StrFormat(
                    "the ranks keep failing, after %d restarts in a row (--max-restarts): %s",
                    options_.max_restarts, fault.message())};
      }
      restarts_in_a_row_ = 0;
    }

    Tell(absl::StrFormat("%s; restarting the ranks", fault.message()));
    WorkerOptions workers = options_.workers;
    workers.workarounds = supervisor_->workarounds();
    std::unique_ptr<Supervisor> next = StartRanks(std::move(workers));
    {
      const std::lock_guard lock(mutex_);
      supervisor_.swap(next);
      ++status_.restarts;
    }
    NoteRecovering(fault);
    return absl::OkStatus();
  }

  void NoteRecovering(const absl::Status& fault) {
    {
      const std::lock_guard lock(mutex_);
      status_.fault = fault;
    }
    MoveTo(EngineState::kRecovering);
  }

  void Tell(const std::string& text) const {
    if (options_.on_recovery) options_.on_recovery(text);
  }

  // Returns whether there is anything to flush. If so, the engine's thread will stop by itself.
  bool StartFlush() {
    const std::lock_guard lock(mutex_);
    if (!options_.disk || status_.state != EngineState::kReady) return false;
    is_stopping_ = true;
    tasks_->Push([this, refusal = Refusal()] {
      scheduler_.Flush(refusal);
      flush_deadline_ = Clock::now() + kFlushTime;
    });
    return true;
  }

  // The ranks' pulses bring this about at least every second.
  void StopIfFlushed(EngineState state) {
    if (!flush_deadline_) return;
    const bool is_flushed = scheduler_.status().disk.value_or(DiskUse()).pending_nodes == 0;
    if (is_flushed || state != EngineState::kReady || Clock::now() > *flush_deadline_) {
      MoveTo(EngineState::kStopped);
    }
  }

  void SendSteps() {
    while (auto step = scheduler_.NextStep()) {
      supervisor_->Send(*std::move(step));
      mask_deadline_.reset();
    }
    StartMaskJobs();
  }

  void Run() {
    if (options_.disk) options_.disk->SetWake([tasks = tasks_] { tasks->Push([] {}); });
    while (auto task = NextTask()) {
      // Requests that arrive together then share a step.
      do {
        (*task)();
      } while ((task = tasks_->TryPop()));
      StartMaskJobs();
      if (Publish() == EngineState::kReady) SendSteps();
      StopIfFlushed(Publish());
    }
    // The state is final once the queue has closed, so it can be read without the lock.
    scheduler_.FailAll(Refusal());
    Publish();
    supervisor_->Stop();
  }

  // A step that is held back for a mask goes without it at the deadline.
  std::optional<Task> NextTask() {
    const std::optional<double> patience_seconds = scheduler_.MaskPatienceSeconds();
    if (!patience_seconds) {
      mask_deadline_.reset();
      return tasks_->Pop();
    }
    const Clock::time_point now = Clock::now();
    if (!mask_deadline_) {
      mask_deadline_ = now + std::chrono::ceil<Clock::duration>(
                                 std::chrono::duration<double>(*patience_seconds));
    }
    if (now < *mask_deadline_) {
      if (std::optional<Task> task = tasks_->PopWithin(*mask_deadline_ - now)) return task;
    }
    return [this] { scheduler_.StopWaitingForMasks(); };
  }

  void StartMaskJobs() {
    for (MaskJob& job : scheduler_.TakeMaskJobs()) mask_threads_.Start(std::move(job));
  }

  EngineState Publish() {
    std::unique_lock lock(mutex_);
    status_.scheduler = scheduler_.status();
    status_.pulses = pulses_;
    for (const HeldUpdate& held : held_) open_requests_ -= held.update.ending ? 1 : 0;
    const EngineState state = status_.state;
    lock.unlock();

    for (auto& [sink, update] : held_) (*sink)(std::move(update));
    held_.clear();
    return state;
  }

  void MoveTo(EngineState state, absl::Status failure = absl::OkStatus()) {
    const std::lock_guard lock(mutex_);
    if (has_ended()) return;
    status_.state = state;
    status_.failure = std::move(failure);
    if (has_ended()) tasks_->Close();
    state_changed_.notify_all();
  }

  bool has_ended() const {
    return status_.state == EngineState::kFailed || status_.state == EngineState::kStopped;
  }

  absl::Status Refusal() const {
    return absl::UnavailableError(status_.failure.ok() ? "the server is stopping"
                                                       : status_.failure.message());
  }

  const EngineOptions options_;
  const SchedulerLimits limits_;
  // A mask thread may post to this after the engine has gone, when it is closed.
  const std::shared_ptr<BlockingQueue<Task>> tasks_ = std::make_shared<BlockingQueue<Task>>();

  // Only `thread_` uses these.
  FileWatch file_watch_;
  Scheduler scheduler_;
  MaskThreads mask_threads_;
  std::optional<Clock::time_point> mask_deadline_, flush_deadline_;
  UsefulWork work_;
  std::vector<HeldUpdate> held_;
  std::set<std::string> warnings_;
  Clock::time_point ready_since_;
  Clock::duration uptime_ = {};  // Of ranks that have just failed.
  int restarts_in_a_row_ = 0;
  int64_t pulses_ = 0;

  mutable std::mutex mutex_;  // Guards the next six.
  std::condition_variable state_changed_;
  EngineStatus status_;
  RequestId next_id_ = 1;
  int open_requests_ = 0;
  bool is_stopping_ = false;
  std::unique_ptr<Supervisor> supervisor_;  // Only `thread_` replaces it.

  std::once_flag joined_;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Engine> Engine::Start(EngineOptions options) {
  return std::make_unique<ThreadedEngine>(std::move(options));
}

}  // namespace yoke

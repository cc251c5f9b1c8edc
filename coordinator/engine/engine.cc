#include "coordinator/engine/engine.h"

#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "common/blocking_queue.h"
#include "coordinator/scheduler/scheduler.h"
#include "coordinator/scheduler/validation.h"
#include "coordinator/supervisor/supervisor.h"

namespace yoke {
namespace {

// One thread owns the scheduler. Clients and the supervisor reach it by posting tasks.
class ThreadedEngine final : public Engine {
 public:
  explicit ThreadedEngine(EngineOptions options)
      : options_(std::move(options)),
        limits_(SchedulerLimits::For(options_.plan)),
        scheduler_(limits_,
                   {options_.plan.prompt_options().begin(), options_.plan.prompt_options().end()},
                   options_.on_request_end),
        supervisor_(options_.model_path, options_.plan, options_.workers, MakeEvents()),
        thread_(&ThreadedEngine::Run, this) {}

  ~ThreadedEngine() override { Stop(); }

  absl::Status WaitUntilReady() override {
    std::unique_lock lock(mutex_);
    state_changed_.wait(lock, [this] { return status_.state != EngineState::kLoading; });
    if (status_.state == EngineState::kStopped) return absl::CancelledError("Yoke was stopped");
    return status_.failure;
  }

  absl::StatusOr<RequestId> Submit(TokenRequest request, TokenSink sink) override {
    RETURN_IF_ERROR(ValidateRequest(request, limits_.vocabulary, limits_.context));
    const std::lock_guard lock(mutex_);
    if (has_ended()) return Refusal();
    const RequestId id = next_id_++;
    tasks_.Push([this, id, request = std::move(request), sink = std::move(sink)]() mutable {
      scheduler_.Add(id, std::move(request), std::move(sink));
    });
    return id;
  }

  void Cancel(RequestId id) override {
    tasks_.Push([this, id] { scheduler_.Cancel(id); });
  }

  EngineStatus status() const override {
    const std::lock_guard lock(mutex_);
    EngineStatus status = status_;
    status.ranks = supervisor_.ranks();
    return status;
  }

  void Stop() override {
    MoveTo(EngineState::kStopped);
    std::call_once(joined_, [this] { thread_.join(); });
  }

 private:
  SupervisorEvents MakeEvents() {
    SupervisorEvents events;
    events.warning = [this](std::string text) {
      if (!options_.on_warning) return;
      tasks_.Push([this, text = std::move(text)] { options_.on_warning(text); });
    };
    events.ready = [this] { tasks_.Push([this] { MoveTo(EngineState::kReady); }); };
    events.report = [this](internal::StepReport report) {
      tasks_.Push([this, report = std::move(report)] {
        const absl::Status status = scheduler_.Report(report);
        if (!status.ok()) MoveTo(EngineState::kFailed, status);
      });
    };
    events.failure = [this](const absl::Status& status) { MoveTo(EngineState::kFailed, status); };
    return events;
  }

  void Run() {
    while (auto task = tasks_.Pop()) {
      // Requests that arrive together then share a step.
      do {
        (*task)();
      } while ((task = tasks_.TryPop()));
      if (Publish() != EngineState::kReady) continue;
      while (auto step = scheduler_.NextStep()) supervisor_.Send(*std::move(step));
      Publish();
    }
    // The state is final once the queue has closed, so it can be read without the lock.
    scheduler_.FailAll(Refusal());
    Publish();
    supervisor_.Stop();
  }

  EngineState Publish() {
    const std::lock_guard lock(mutex_);
    status_.scheduler = scheduler_.status();
    return status_.state;
  }

  void MoveTo(EngineState state, absl::Status failure = absl::OkStatus()) {
    const std::lock_guard lock(mutex_);
    if (has_ended()) return;
    status_.state = state;
    status_.failure = std::move(failure);
    if (has_ended()) tasks_.Close();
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
  BlockingQueue<std::function<void()>> tasks_;
  Scheduler scheduler_;

  mutable std::mutex mutex_;  // Guards the next three.
  std::condition_variable state_changed_;
  EngineStatus status_;
  RequestId next_id_ = 1;

  std::once_flag joined_;
  Supervisor supervisor_;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Engine> Engine::Start(EngineOptions options) {
  return std::make_unique<ThreadedEngine>(std::move(options));
}

}  // namespace yoke

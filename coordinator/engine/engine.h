// The running model: the ranks of a plan, and the scheduler that feeds them. Library: yoke_engine.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "common/files/file_watch.h"
#include "coordinator/scheduler/status.h"
#include "coordinator/supervisor/rank_status.h"
#include "proto/plan.pb.h"

namespace yoke {

class DiskCache;

struct EngineOptions {
  std::string model_path;  // A local GGUF file or folder, which every rank opens.
  v1::Plan plan;
  // The engine fails before it would give a token from other contents than these have at its start.
  std::vector<WatchedFile> model_files;
  WorkerOptions workers;
  // Optional. Gets each distinct warning once, on the engine's thread.
  std::function<void(const std::string&)> on_warning;
  // Optional. Gets each request that ends, on the same thread.
  std::function<void(const RequestSummary&)> on_request_end;
  // Once the ranks have been ready, they are restarted after a fault, up to this many times in a
  // row without useful work in between.
  int max_restarts = 0;
  // Optional. Gets an account of each step of a recovery, on the engine's thread.
  std::function<void(const std::string&)> on_recovery;
  // The most requests that may be open beyond the plan's `parallel`.
  std::optional<int> max_queue;
  // Optional. Keeps the prefix cache beyond the life of these ranks. No other engine may use it.
  std::shared_ptr<DiskCache> disk;
};

enum class EngineState : uint8_t { kLoading, kReady, kFailed, kStopped, kRecovering };

struct EngineStatus {
  EngineState state = EngineState::kLoading;
  absl::Status failure;  // For kFailed.
  std::vector<RankStatus> ranks;
  SchedulerStatus scheduler;
  absl::Status fault;  // For kRecovering.
  int64_t restarts = 0;
  // Rises about once a second, while every worker and the engine's own threads are alive.
  int64_t pulses = 0;
};

// Any thread may call any method. Sinks and callbacks may call any but WaitUntilReady and Stop.
class Engine {
 public:
  // Starts the workers and returns at once. Every failure, even to start them, comes through
  // WaitUntilReady and status. The workers die with this process.
  static std::unique_ptr<Engine> Start(EngineOptions options);

  virtual ~Engine() = default;  // Stops.

  // Blocks until every rank has loaded. Returns a rank's failure, or Cancelled after Stop.
  virtual absl::Status WaitUntilReady() = 0;

  // Fails with OutOfRange for a prompt that is too long, with InvalidArgument for any other bad
  // request, with ResourceExhausted if the queue is full, and with Unavailable after a failure or
  // Stop; then `sink` is never called. Otherwise `sink` gets each token once and an ending exactly
  // once, and may be called before this returns. Requests wait while the ranks load or recover.
  virtual absl::StatusOr<RequestId> Submit(TokenRequest request, TokenSink sink) = 0;

  // Ends the request soon with Ending::kCancelled, unless it ends by itself first. Does not wait.
  virtual void Cancel(RequestId id) = 0;

  // Advice that a request's reader has fallen behind, or caught up. A paused request gives up its
  // slot, and later joins the queue again. Does not wait.
  virtual void SetPaused(RequestId /*id*/, bool /*paused*/) {}

  // Never waits for the ranks. Counts all that a sink has been given.
  virtual EngineStatus status() const = 0;

  // Fails open requests with Unavailable, writes to `disk` what that lacks, ends the workers, even
  // while they load, and returns when they are gone and no sink or callback will run again. May be
  // called more than once.
  virtual void Stop() = 0;
};

}  // namespace yoke

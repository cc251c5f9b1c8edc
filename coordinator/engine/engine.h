// The running model: the ranks of a plan, and the scheduler that feeds them. Library: yoke_engine.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/status.h"
#include "coordinator/scheduler/status.h"
#include "coordinator/supervisor/rank_status.h"
#include "proto/plan.pb.h"

namespace yoke {

struct EngineOptions {
  std::string model_path;  // A local GGUF file or folder, which every rank opens.
  v1::Plan plan;
  WorkerOptions workers;
  // Optional. Gets each distinct warning once, on the engine's thread.
  std::function<void(const std::string&)> on_warning;
  // Optional. Gets each request that ends, on the same thread.
  std::function<void(const RequestSummary&)> on_request_end;
};

enum class EngineState : uint8_t { kLoading, kReady, kFailed, kStopped };

struct EngineStatus {
  EngineState state = EngineState::kLoading;
  absl::Status failure;  // For kFailed.
  std::vector<RankStatus> ranks;
  SchedulerStatus scheduler;
};

// Any thread may call any method. Sinks and callbacks may call Submit, Cancel and status.
class Engine {
 public:
  // Starts the workers and returns at once. Every failure, even to start them, comes through
  // WaitUntilReady and status. The workers die with this process.
  static std::unique_ptr<Engine> Start(EngineOptions options);

  virtual ~Engine() = default;  // Stops.

  // Blocks until every rank has loaded. Returns a rank's failure, or Cancelled after Stop.
  virtual absl::Status WaitUntilReady() = 0;

  // Fails with OutOfRange for a prompt that is too long, with InvalidArgument for any other bad
  // request, and with Unavailable after a failure or Stop; then `sink` is never called. Otherwise
  // `sink` gets an ending exactly once, and may be called before this returns. A request that is
  // submitted while the ranks load waits for them.
  virtual absl::StatusOr<RequestId> Submit(TokenRequest request, TokenSink sink) = 0;

  // Ends the request soon with Ending::kCancelled, unless it ends by itself first. Does not wait.
  virtual void Cancel(RequestId id) = 0;

  // Never waits for the ranks.
  virtual EngineStatus status() const = 0;

  // Fails open requests with Unavailable, ends the workers, even while they load, and returns when
  // they are gone and no sink or callback will run again. May be called more than once.
  virtual void Stop() = 0;
};

}  // namespace yoke

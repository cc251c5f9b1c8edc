// One running request. The engine only queues its tokens; the thread that reads does the text work.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "common/status.h"
#include "coordinator/engine/engine.h"
#include "coordinator/service/metrics.h"
#include "coordinator/service/response_builder.h"
#include "proto/inference.pb.h"

namespace yoke {

// How long a reader waits for tokens before it checks again that its client is still there.
inline constexpr std::chrono::milliseconds kClientCheckInterval(20);

// A request with this many tokens that Next has not taken is paused until it does.
inline constexpr int kMostUnreadTokens = 1024;

// For one thread at a time. Destroying it cancels the request.
class Generation {
 public:
  static absl::StatusOr<std::unique_ptr<Generation>> Start(
      std::shared_ptr<Engine> engine, TokenRequest request, ResponseBuilder builder,
      std::shared_ptr<Metrics> metrics = std::make_shared<Metrics>());
  ~Generation();

  // Everything generated since the last call, or nothing if `patience` runs out first. Do not call
  // it again after a failure, or once finished.
  absl::StatusOr<std::optional<v1::GenerateResponse>> Next(std::chrono::milliseconds patience);

  // Whether Next has returned the last response.
  bool finished() const { return builder_.finished(); }
  int prompt_tokens() const { return builder_.prompt_tokens(); }

 private:
  class Inbox;
  Generation(std::shared_ptr<Engine> engine, RequestId id, std::shared_ptr<Inbox> inbox,
             ResponseBuilder builder);
  void Cancel();

  std::shared_ptr<Engine> engine_;
  std::optional<RequestId> id_;  // While the engine may still be working on the request.
  std::shared_ptr<Inbox> inbox_;
  ResponseBuilder builder_;
};

}  // namespace yoke

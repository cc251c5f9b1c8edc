// One running sample. The engine only queues its tokens; the thread that reads does the text work.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "common/base/status.h"
#include "coordinator/service/model_leases.h"
#include "coordinator/service/prepared_prompt.h"
#include "coordinator/service/response_builder.h"
#include "proto/inference.pb.h"

namespace yoke {

// How long a reader waits for tokens before it checks again that its client is still there.
inline constexpr std::chrono::milliseconds kClientCheckInterval(20);

// A request with this many tokens that Next has not taken is paused until it does.
inline constexpr int kMostUnreadTokens = 1024;

struct SampleOptions {
  int index = 0;       // Is added to the seed.
  uint64_t group = 0;  // As in TokenRequest.
  // Whether its request has been accepted already. Then it waits if the queue is full.
  bool is_accepted = false;
};

// For one thread at a time. Destroying it cancels the request.
class Generation {
 public:
  // `prepared` was made from `request`, which need not outlive the call. Fails as Engine::Submit
  // does, and with Unavailable if memory is short. If `lease` has to wait for its model, so does
  // the sample, and such failures come from Next.
  static absl::StatusOr<std::unique_ptr<Generation>> Start(
      const v1::GenerateRequest& request, std::shared_ptr<const PreparedPrompt> prepared,
      std::shared_ptr<ModelLeases::Lease> lease, const SampleOptions& sample = {});
  ~Generation();

  // Everything generated since the last call, or nothing if `patience` runs out first. Do not call
  // it again after a failure, or once finished.
  absl::StatusOr<std::optional<v1::GenerateResponse>> Next(std::chrono::milliseconds patience);

  // Whether Next has returned the last response.
  bool finished() const { return builder_.finished(); }

 private:
  class Inbox;
  Generation(const v1::GenerateRequest& request, std::shared_ptr<const PreparedPrompt> prepared,
             std::shared_ptr<ModelLeases::Lease> lease, const SampleOptions& sample);

  absl::Status SubmitOnceLoaded(std::chrono::milliseconds patience);
  absl::Status Submit();
  absl::Status ReadUpdates(std::chrono::milliseconds patience);
  absl::Status Read(TokenUpdate& update);
  absl::Status EnforceBudget();
  void Cancel();

  const std::shared_ptr<const PreparedPrompt> prepared_;
  const std::shared_ptr<ModelLeases::Lease> lease_;
  Engine* engine_ = nullptr;  // The lease's, once it is granted.
  SampleOptions sample_;
  const std::shared_ptr<Inbox> inbox_;
  ResponseBuilder builder_;
  int most_tokens_ = 0;  // Of the reply, by `max_tokens` and the context.

  // The reasoning budget, while it lies ahead. The engine is asked for no more than that, and the
  // sample is then submitted again, with `reply_` as the start of its reply.
  std::optional<int> budget_;
  std::vector<int32_t> reply_;
  std::optional<int> cached_tokens_;  // As first reported.

  bool must_submit_ = true;
  std::optional<RequestId> id_;  // While the engine may still be working on the request.
};

}  // namespace yoke

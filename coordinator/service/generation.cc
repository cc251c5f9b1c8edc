#include "coordinator/service/generation.h"

#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

namespace yoke {

// Shared with the engine's sink, which may outlive the Generation.
class Generation::Inbox {
 public:
  void Put(TokenUpdate update) {
    {
      const std::lock_guard lock(mutex_);
      updates_.push_back(std::move(update));
    }
    filled_.notify_one();
  }

  std::vector<TokenUpdate> TakeAll(std::chrono::milliseconds patience) {
    std::unique_lock lock(mutex_);
    filled_.wait_for(lock, patience, [this] { return !updates_.empty(); });
    return std::exchange(updates_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable filled_;
  std::vector<TokenUpdate> updates_;
};

absl::StatusOr<std::unique_ptr<Generation>> Generation::Start(std::shared_ptr<Engine> engine,
                                                              TokenRequest request,
                                                              ResponseBuilder builder) {
  auto inbox = std::make_shared<Inbox>();
  TokenSink sink = [inbox](TokenUpdate update) { inbox->Put(std::move(update)); };
  ASSIGN_OR_RETURN(const RequestId id, engine->Submit(std::move(request), std::move(sink)));
  return std::unique_ptr<Generation>(
      new Generation(std::move(engine), id, std::move(inbox), std::move(builder)));
}

Generation::Generation(std::shared_ptr<Engine> engine, RequestId id, std::shared_ptr<Inbox> inbox,
                       ResponseBuilder builder)
    : engine_(std::move(engine)), id_(id), inbox_(std::move(inbox)), builder_(std::move(builder)) {}

Generation::~Generation() { Cancel(); }

void Generation::Cancel() {
  if (id_) engine_->Cancel(*id_);
  id_.reset();
}

absl::StatusOr<std::optional<v1::GenerateResponse>> Generation::Next(
    std::chrono::milliseconds patience) {
  for (const TokenUpdate& update : inbox_->TakeAll(patience)) {
    if (update.ending) id_.reset();
    if (update.ending == Ending::kFailed) return update.failure;
    if (update.ending == Ending::kCancelled)
      return absl::CancelledError("the request was cancelled");
    builder_.Add(update);
    if (builder_.finished()) {
      Cancel();  // The engine knows nothing of stop strings or calls.
      break;
    }
  }
  return builder_.Take();
}

}  // namespace yoke

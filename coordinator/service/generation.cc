#include "coordinator/service/generation.h"

#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

namespace yoke {

// Shared with the engine's sink, which may outlive the Generation.
class Generation::Inbox {
 public:
  Inbox(Engine& engine, std::shared_ptr<Metrics> metrics)
      : engine_(engine), metrics_(std::move(metrics)) {}

  void SetId(RequestId id) {
    const std::lock_guard lock(mutex_);
    id_ = id;
  }

  void Put(TokenUpdate update) {
    for (size_t i = 0; i < update.tokens.size(); ++i) TimeToken();
    {
      const std::lock_guard lock(mutex_);
      unread_tokens_ += std::ssize(update.tokens);
      if (unread_tokens_ >= kMostUnreadTokens) SetPaused(true);
      updates_.push_back(std::move(update));
    }
    filled_.notify_one();
  }

  std::vector<TokenUpdate> TakeAll(std::chrono::milliseconds patience) {
    std::unique_lock lock(mutex_);
    filled_.wait_for(lock, patience, [this] { return !updates_.empty(); });
    unread_tokens_ = 0;
    SetPaused(false);
    return std::exchange(updates_, {});
  }

  // Only the first outcome counts.
  void NoteEnd(Metrics::Outcome outcome) {
    if (!std::exchange(has_ended_, true)) metrics_->NoteEnd(outcome, Clock::now() - start_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  void TimeToken() {
    const Clock::time_point now = Clock::now();
    last_token_ ? metrics_->NoteNextToken(now - *last_token_)
                : metrics_->NoteFirstToken(now - start_);
    last_token_ = now;
  }

  // Under the lock, so that the engine hears of the changes in their order.
  void SetPaused(bool paused) {
    if (id_ && std::exchange(is_paused_, paused) != paused) engine_.SetPaused(*id_, paused);
  }

  Engine& engine_;
  const std::shared_ptr<Metrics> metrics_;
  const Clock::time_point start_ = Clock::now();
  std::optional<Clock::time_point> last_token_;  // The sink's.
  bool has_ended_ = false;                       // The reader's.

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable filled_;
  std::vector<TokenUpdate> updates_;
  std::optional<RequestId> id_;
  int64_t unread_tokens_ = 0;
  bool is_paused_ = false;
};

absl::StatusOr<std::unique_ptr<Generation>> Generation::Start(std::shared_ptr<Engine> engine,
                                                              TokenRequest request,
                                                              ResponseBuilder builder,
                                                              std::shared_ptr<Metrics> metrics) {
  auto inbox = std::make_shared<Inbox>(*engine, std::move(metrics));
  TokenSink sink = [inbox](TokenUpdate update) { inbox->Put(std::move(update)); };
  ASSIGN_OR_RETURN(const RequestId id, engine->Submit(std::move(request), std::move(sink)));
  inbox->SetId(id);
  return std::unique_ptr<Generation>(
      new Generation(std::move(engine), id, std::move(inbox), std::move(builder)));
}

Generation::Generation(std::shared_ptr<Engine> engine, RequestId id, std::shared_ptr<Inbox> inbox,
                       ResponseBuilder builder)
    : engine_(std::move(engine)), id_(id), inbox_(std::move(inbox)), builder_(std::move(builder)) {}

Generation::~Generation() {
  Cancel();
  inbox_->NoteEnd(Metrics::Outcome::kCancelled);
}

void Generation::Cancel() {
  if (id_) engine_->Cancel(*id_);
  id_.reset();
}

absl::StatusOr<std::optional<v1::GenerateResponse>> Generation::Next(
    std::chrono::milliseconds patience) {
  for (const TokenUpdate& update : inbox_->TakeAll(patience)) {
    if (update.ending) id_.reset();
    if (update.ending == Ending::kFailed) {
      inbox_->NoteEnd(Metrics::Outcome::kFailed);
      return update.failure;
    }
    if (update.ending == Ending::kCancelled)
      return absl::CancelledError("the request was cancelled");
    if (const absl::Status failure = builder_.Add(update); !failure.ok()) {
      inbox_->NoteEnd(Metrics::Outcome::kFailed);
      return failure;
    }
    if (builder_.finished()) {
      inbox_->NoteEnd(Metrics::Outcome::kFinished);
      Cancel();  // The engine knows nothing of stop strings or calls.
      break;
    }
  }
  return builder_.Take();
}

}  // namespace yoke

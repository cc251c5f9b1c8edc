#include "coordinator/service/generation.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "coordinator/engine/engine.h"
#include "coordinator/memory/memory_guard.h"

namespace yoke {
namespace {

// A model that opens its reasoning itself has done so within this many tokens.
constexpr int kOpeningTokens = 8;

int MostTokens(const TokenRequest& request, int context) {
  const int room = context - static_cast<int>(request.prompt.size());
  return std::min(request.max_tokens.value_or(room), room);
}

// A sample's constraint that has seen all but the last of `reply`. Null if `constraint` is.
absl::StatusOr<std::shared_ptr<TokenConstraint>> ResumeConstraint(
    const ReplyConstraint* constraint, const std::vector<int32_t>& reply) {
  if (constraint == nullptr) return nullptr;
  std::shared_ptr<TokenConstraint> sample = constraint->NewSample();
  for (size_t i = 0; i + 1 < reply.size(); ++i) {
    if (!sample->Advance(reply[i])) {
      return absl::InternalError("the reply's form does not allow the reasoning to end here");
    }
  }
  return sample;
}

}  // namespace

// Shared with the engine's sink, which may outlive the Generation.
class Generation::Inbox {
 public:
  explicit Inbox(std::shared_ptr<Metrics> metrics) : metrics_(std::move(metrics)) {}

  void SetRequest(Engine& engine, RequestId id) {
    const std::lock_guard lock(mutex_);
    engine_ = &engine;
    id_ = id;
    is_paused_ = false;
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
    const Unguarded unguarded;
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
    if (id_ && std::exchange(is_paused_, paused) != paused) engine_->SetPaused(*id_, paused);
  }

  const std::shared_ptr<Metrics> metrics_;
  const Clock::time_point start_ = Clock::now();
  std::optional<Clock::time_point> last_token_;  // The sink's.
  bool has_ended_ = false;                       // The reader's.

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable filled_;
  std::vector<TokenUpdate> updates_;
  Engine* engine_ = nullptr;
  std::optional<RequestId> id_;
  int64_t unread_tokens_ = 0;
  bool is_paused_ = false;
};

absl::StatusOr<std::unique_ptr<Generation>> Generation::Start(
    const v1::GenerateRequest& request, std::shared_ptr<const PreparedPrompt> prepared,
    std::shared_ptr<ModelLeases::Lease> lease, const SampleOptions& sample) {
  std::unique_ptr<Generation> generation(
      new Generation(request, std::move(prepared), std::move(lease), sample));
  absl::Status status = generation->SubmitOnceLoaded({});
  if (status.ok()) return generation;
  generation->inbox_->NoteEnd(Metrics::Outcome::kRefused);
  return status;
}

Generation::Generation(const v1::GenerateRequest& request,
                       std::shared_ptr<const PreparedPrompt> prepared,
                       std::shared_ptr<ModelLeases::Lease> lease, const SampleOptions& sample)
    : prepared_(std::move(prepared)),
      lease_(std::move(lease)),
      sample_(sample),
      inbox_(std::make_shared<Inbox>(prepared_->metrics)),
      builder_(request, prepared_->prompt, prepared_->frontend->text.tokenizer,
               prepared_->constraint) {
  if (request.has_reasoning_budget()) budget_ = request.reasoning_budget();
}

Generation::~Generation() {
  const Unguarded unguarded;
  Cancel();
  inbox_->NoteEnd(Metrics::Outcome::kCancelled);
}

void Generation::Cancel() {
  if (id_) engine_->Cancel(*id_);
  id_.reset();
}

absl::Status Generation::SubmitOnceLoaded(std::chrono::milliseconds patience) {
  ASSIGN_OR_RETURN(const ResidentModel* const model, lease_->Await(patience));
  if (model == nullptr) {
    sample_.is_accepted = true;
    return absl::OkStatus();
  }
  if (model->frontend != prepared_->frontend &&
      model->frontend->without_images.lock() != prepared_->frontend) {
    return absl::UnavailableError(
        "the model's files have changed since the request was tokenized; send it again");
  }
  engine_ = model->engine.get();
  most_tokens_ = MostTokens(prepared_->tokens, model->context);
  if (budget_ >= most_tokens_) budget_.reset();
  return Submit();
}

absl::Status Generation::Submit() {
  ASSIGN_OR_RETURN(auto constraint, ResumeConstraint(prepared_->constraint.get(), reply_));
  if (!HasSpareMemory(prepared_->engine_bytes)) return absl::UnavailableError(kOutOfMemory);
  const Unguarded unguarded;
  TokenRequest request = prepared_->tokens;
  request.sampling.seed += sample_.index;
  request.group = sample_.group;
  if (budget_) request.max_tokens = budget_;
  request.reply_so_far = reply_;
  if (cached_tokens_) request.score_prompt = false;  // The first submission has scored it.
  request.constraint = std::move(constraint);
  const absl::StatusOr<RequestId> id = engine_->Submit(
      std::move(request), [inbox = inbox_](TokenUpdate update) { inbox->Put(std::move(update)); });
  if (absl::IsResourceExhausted(id.status()) && sample_.is_accepted) return absl::OkStatus();
  ASSIGN_OR_RETURN(id_, id);
  inbox_->SetRequest(*engine_, *id_);
  must_submit_ = false;
  sample_.is_accepted = true;
  return absl::OkStatus();
}

absl::StatusOr<std::optional<v1::GenerateResponse>> Generation::Next(
    std::chrono::milliseconds patience) {
  const absl::Status status = Guarded([&] {
    if (engine_ == nullptr) return SubmitOnceLoaded(patience);
    RETURN_IF_ERROR(ReadUpdates(patience));
    return must_submit_ && !finished() ? Submit() : absl::OkStatus();
  });
  if (!status.ok() || finished()) {
    const Unguarded unguarded;
    if (!absl::IsCancelled(status)) {
      inbox_->NoteEnd(status.ok() ? Metrics::Outcome::kFinished : Metrics::Outcome::kFailed);
    }
    Cancel();  // The engine knows nothing of stop strings or calls.
  }
  RETURN_IF_ERROR(status);
  return builder_.Take();
}

absl::Status Generation::ReadUpdates(std::chrono::milliseconds patience) {
  std::vector<TokenUpdate> updates = inbox_->TakeAll(patience);
  // Another thread allocated them, so freeing them must not offset this thread's growth.
  const absl::Cleanup free_updates = [&] {
    const Unguarded unguarded;
    std::exchange(updates, {});
  };
  for (TokenUpdate& update : updates) {
    if (!finished()) RETURN_IF_ERROR(Read(update));
  }
  return absl::OkStatus();
}

absl::Status Generation::Read(TokenUpdate& update) {
  if (update.ending) id_.reset();
  if (update.ending == Ending::kFailed) return update.failure;
  if (update.ending == Ending::kCancelled) return absl::CancelledError("the request was cancelled");
  if (cached_tokens_) update.cached_tokens = *cached_tokens_;
  const bool meets_budget = budget_ && update.ending == Ending::kLength;
  if (meets_budget) update.ending.reset();
  if (budget_) {
    for (const ScoredToken& drawn : update.tokens) reply_.push_back(drawn.token);
  }
  RETURN_IF_ERROR(builder_.Add(update));
  if (!meets_budget || finished()) return absl::OkStatus();
  cached_tokens_ = update.cached_tokens;
  return EnforceBudget();
}

absl::Status Generation::EnforceBudget() {
  std::vector<int32_t> closing = builder_.TokensThatCloseReasoning();
  const int next = static_cast<int>(reply_.size()) + 1;
  const bool may_yet_reason = closing.empty() && next <= kOpeningTokens && next < most_tokens_;
  budget_ = may_yet_reason ? std::optional(next) : std::nullopt;
  must_submit_ = true;

  closing.resize(std::min(closing.size(), most_tokens_ - reply_.size()));
  reply_.insert(reply_.end(), closing.begin(), closing.end());
  // These tokens are certain, so their log-probability is 0.
  TokenUpdate update{.cached_tokens = *cached_tokens_};
  for (const int32_t token : closing) {
    ScoredToken& forced = update.tokens.emplace_back(ScoredToken{.token = token});
    if (prepared_->tokens.top_logprobs > 0) forced.top = {{.token = token}};
  }
  if (std::ssize(reply_) == most_tokens_) update.ending = Ending::kLength;
  return builder_.Add(update);
}

}  // namespace yoke

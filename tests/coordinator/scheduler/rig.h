// Runs a scheduler against fake ranks.
#pragma once

#include <deque>
#include <map>
#include <numeric>

#include "coordinator/scheduler/scheduler.h"
#include "coordinator/scheduler/validation.h"
#include "tests/coordinator/scheduler/fake_ranks.h"
#include "tests/support/status_matchers.h"

namespace yoke::testing {

inline constexpr SchedulerLimits kLimits = {.vocabulary = 1000,
                                            .context = 512,
                                            .slots = 4,
                                            .kv_pages = 32,
                                            .step_rows = 128,
                                            .prefill_rows_beside_decoding = 32,
                                            .steps_ahead = 3,
                                            .prefill_steps_ahead = 2};

// Prompts of different lengths have no start in common.
inline TokenRequest Request(int prompt_length, std::optional<int> max_tokens, uint64_t seed = 0) {
  TokenRequest request{.prompt = std::vector<int32_t>(prompt_length), .max_tokens = max_tokens};
  std::iota(request.prompt.begin(), request.prompt.end(), 0);
  if (prompt_length > 0) request.prompt[0] = prompt_length;
  request.sampling.seed = seed;
  return request;
}

struct Reply {
  std::vector<int32_t> scored;
  std::vector<int32_t> tokens;
  std::optional<Ending> ending;
  absl::Status failure;
  int cached_tokens = 0;
};

// Allows a third of the first 96 tokens, which depends on all that the reply has drawn.
class FakeConstraint final : public TokenConstraint {
 public:
  const std::vector<uint32_t>& Allowed() override {
    mask_.assign(3, 0);
    mask_[sum_ % 3] = ~0U;
    return mask_;
  }
  bool Advance(int32_t token) override {
    const bool is_allowed = token / 32 == sum_ % 3;
    sum_ += token;
    return is_allowed;
  }
  std::shared_ptr<TokenConstraint> Fork() override {
    return std::make_shared<FakeConstraint>(*this);
  }

 private:
  int sum_ = 0;
  std::vector<uint32_t> mask_;
};

// The reply that `request` must get, however it is scheduled.
inline Reply Expected(const TokenRequest& request, const SchedulerLimits& limits) {
  Reply reply{.ending = Ending::kLength};
  if (request.score_prompt) reply.scored.assign(request.prompt.begin() + 1, request.prompt.end());
  std::vector<int32_t> all = request.prompt;
  FakeConstraint constraint;
  while (std::ssize(all) < limits.context && std::ssize(reply.tokens) != request.max_tokens) {
    all.push_back(FakeNextToken(all, request.sampling.seed, limits.vocabulary));
    if (request.constraint != nullptr) {
      all.back() = UnderMask(all.back(), constraint.Allowed());
      constraint.Advance(all.back());
    }
    reply.tokens.push_back(all.back());
    if (std::ranges::count(request.stop_tokens, all.back()) > 0) {
      reply.ending = Ending::kStopToken;
      break;
    }
  }
  return reply;
}

// A scheduler, its ranks and its clients. Steps stay in flight until the test lets them finish.
struct Rig {
  explicit Rig(const SchedulerLimits& limits = kLimits, DiskCache* disk = nullptr)
      : limits(limits),
        scheduler(limits, {}, nullptr, disk),
        ranks(limits, disk != nullptr ? disk->buffers() : std::span<std::byte>()) {}

  RequestId Add(const TokenRequest& request) {
    EXPECT_OK(ValidateRequest(request, limits.vocabulary, limits.context));
    const auto id = static_cast<RequestId>(requests.size());
    requests.push_back(request);
    replies.emplace_back();
    scheduler.Add(id, request, [this, id](const TokenUpdate& update) { Take(id, update); });
    return id;
  }

  void Take(RequestId id, const TokenUpdate& update) {
    Reply& reply = replies[id];
    EXPECT_FALSE(reply.ending) << "an update follows the ending";
    for (const ScoredToken& score : update.prompt_scores) {
      reply.scored.push_back(score.token);
      EXPECT_EQ(-score.logprob, reply.scored.size());
    }
    for (const ScoredToken& drawn : update.tokens) {
      EXPECT_EQ(-drawn.logprob, requests[id].prompt.size() + reply.tokens.size());
      EXPECT_EQ(std::ssize(drawn.top), requests[id].top_logprobs);
      reply.tokens.push_back(drawn.token);
    }
    reply.ending = update.ending;
    reply.failure = update.failure;
    reply.cached_tokens = update.cached_tokens;
  }

  // Returns the rows of each chunk of each step that the scheduler sends now.
  std::vector<std::vector<int>> Send() {
    std::vector<std::vector<int>> shapes;
    while (const auto step = scheduler.NextStep()) {
      reports.push_back(ranks.Run(*step));
      shapes.emplace_back();
      for (const internal::Chunk& chunk : step->chunks()) shapes.back().push_back(chunk.rows());
    }
    EXPECT_LE(std::ssize(reports),
              std::max(limits.steps_ahead, limits.stages == 1 ? 1 : limits.stages + 1));
    return shapes;
  }

  void FinishStep() {
    EXPECT_OK(scheduler.Report(reports.front()));
    reports.pop_front();
  }

  // Computes the masks that are due, and returns whether there were any.
  bool FinishMasks() {
    const std::vector<MaskJob> jobs = scheduler.TakeMaskJobs();
    for (const MaskJob& job : jobs) {
      TokenMask mask = ComputeMask(job);
      mask.seconds = mask_seconds;
      scheduler.SetMask(std::move(mask));
    }
    return !jobs.empty();
  }

  // Finishes the masks or else one step, and returns whether there was anything to do.
  bool Turn() {
    Send();
    if (FinishMasks()) return true;
    if (reports.empty()) return false;
    FinishStep();
    return true;
  }

  // Runs until all is done, and checks every reply and that nothing is still held.
  void Drain() {
    while (Turn()) {
    }
    for (size_t id = 0; id < requests.size(); ++id) {
      SCOPED_TRACE(id);
      Reply expected = Expected(requests[id], limits);
      const Reply& reply = replies[id];
      if (stopped_early.contains(id) && reply.ending != expected.ending) {
        EXPECT_EQ(reply.ending, stopped_early[id]);
        expected.scored.resize(std::min(expected.scored.size(), reply.scored.size()));
        expected.tokens.resize(std::min(expected.tokens.size(), reply.tokens.size()));
      } else {
        EXPECT_EQ(reply.ending, expected.ending);
      }
      EXPECT_EQ(reply.scored, expected.scored);
      EXPECT_EQ(reply.tokens, expected.tokens);
    }
    const SchedulerStatus status = scheduler.status();
    EXPECT_EQ(status.running + status.queued + status.kv_pages_used, 0);
  }

  // The prompt, and the reply so far.
  std::vector<int32_t> History(RequestId id) const {
    std::vector<int32_t> tokens = requests[id].prompt;
    tokens.insert(tokens.end(), replies[id].tokens.begin(), replies[id].tokens.end());
    return tokens;
  }

  void Cancel(RequestId id) {
    scheduler.Cancel(id);
    EXPECT_TRUE(replies[id].ending);
    stopped_early[id] = Ending::kCancelled;
  }

  const SchedulerLimits limits;
  Scheduler scheduler;
  FakeRanks ranks;
  std::deque<internal::StepReport> reports;
  std::vector<TokenRequest> requests;
  std::vector<Reply> replies;
  std::map<size_t, Ending> stopped_early;
  double mask_seconds = 0;  // A step takes one.
};

}  // namespace yoke::testing

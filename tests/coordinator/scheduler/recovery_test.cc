// Requests over fake ranks that fail when the test says so.
#include <random>

#include "tests/coordinator/scheduler/rig.h"

namespace yoke::testing {
namespace {

class RecoveryTest : public ::testing::TestWithParam<std::tuple<int, bool>> {
 protected:
  RequestId Add(const TokenRequest& request) {
    const auto id = static_cast<RequestId>(requests_.size());
    requests_.push_back(request);
    replies_.emplace_back();
    scheduler_.Add(id, request, [this, id](const TokenUpdate& update) {
      Reply& reply = replies_[id];
      EXPECT_FALSE(reply.ending) << "an update follows the ending";
      for (const ScoredToken& score : update.prompt_scores) reply.scored.push_back(score.token);
      for (const ScoredToken& drawn : update.tokens) reply.tokens.push_back(drawn.token);
      reply.ending = update.ending;
      reply.failure = update.failure;
      reply.cached_tokens = update.cached_tokens;
    });
    return id;
  }

  // Sends what there is to send, and reports one step. Returns false if there was none.
  bool Turn() {
    while (const auto step = scheduler_.NextStep()) {
      if (IsLethal(*step)) {
        Fail(/*from_outside=*/false);
      } else {
        reports_.push_back(ranks_->Run(*step));
      }
    }
    if (reports_.empty()) return false;
    EXPECT_OK(scheduler_.Report(reports_.front()));
    reports_.pop_front();
    return true;
  }

  // Whether the step computes `lethal_position_` of the request with the seed kLethalSeed.
  bool IsLethal(const internal::Step& step) {
    for (const internal::Admission& admission : step.admissions()) {
      seeds_[admission.slot()] = admission.sampling().seed();
    }
    return std::ranges::any_of(step.chunks(), [&](const internal::Chunk& chunk) {
      return seeds_[chunk.slot()] == kLethalSeed &&
             chunk.position() + chunk.rows() > lethal_position_;
    });
  }

  void Fail(bool from_outside) {
    scheduler_.StartOver(absl::UnavailableError("rank 0 died"), from_outside);
    reports_.clear();
    ranks_.emplace(limits_);
    ++faults_;
  }

  void Finish() {
    while (Turn()) {
    }
  }

  void ExpectWhole(RequestId id) const {
    const Reply expected = Expected(requests_[id], limits_);
    EXPECT_EQ(replies_[id].ending, expected.ending) << id << ": " << replies_[id].failure;
    EXPECT_EQ(replies_[id].scored, expected.scored) << id;
    EXPECT_EQ(replies_[id].tokens, expected.tokens) << id;
  }

  void TearDown() override {
    const SchedulerStatus status = scheduler_.status();
    EXPECT_EQ(status.running + status.queued + status.kv_pages_used, 0);
    std::ranges::sort(ended_);
    EXPECT_EQ(std::ranges::adjacent_find(ended_), ended_.end());
    EXPECT_EQ(ended_.size(), requests_.size());
  }

  static constexpr uint64_t kLethalSeed = 666;

  const SchedulerLimits limits_ = [] {
    SchedulerLimits limits = kLimits;
    const auto [stages, has_state_and_drafts] = GetParam();
    limits.stages = stages;
    if (has_state_and_drafts) {
      limits.has_state = true;
      limits.checkpoints = 8;
      limits.drafts = {.tokens = 3, .at_a_loss = true, .has_head = true, .sequences = 4};
    }
    return limits;
  }();
  Scheduler scheduler_{
      limits_, {}, [this](const RequestSummary& ended) { ended_.push_back(ended.id); }};
  std::optional<FakeRanks> ranks_{limits_};
  std::deque<internal::StepReport> reports_;
  std::vector<TokenRequest> requests_;
  std::vector<Reply> replies_;
  std::vector<RequestId> ended_;
  std::map<int, uint64_t> seeds_;  // By slot.
  int lethal_position_ = 0;
  int faults_ = 0;
};

TEST_P(RecoveryTest, KillsAndPausesLoseAndRepeatNothing) {
  std::mt19937 random(1);
  int64_t tokens = 0;
  for (int i = 0; i < 40; ++i) {
    TokenRequest request = Request(1 + 7 * i, 20 + 4 * i, i);
    request.score_prompt = i % 3 == 0;
    tokens += *request.max_tokens;
    Add(request);
  }
  for (int turns = 1; Turn(); ++turns) {
    if (turns % 53 == 0) Fail(/*from_outside=*/true);
    if (turns % 5 > 0) continue;
    const auto id = static_cast<RequestId>(random() % requests_.size());
    scheduler_.SetPaused(id, true);
    Turn();
    scheduler_.SetPaused(id, false);
  }
  EXPECT_GE(faults_, 20);
  for (RequestId id = 0; id < 40; ++id) ExpectWhole(id);
  EXPECT_EQ(scheduler_.status().generated_tokens, tokens);
}

TEST_P(RecoveryTest, ARequestThatKillsTheRanksTwiceIsFailedAndNoOther) {
  for (const int position : {0, 70}) {
    lethal_position_ = position;
    faults_ = 0;
    const RequestId older = Add(Request(10 + position, 150, 1));
    const RequestId lethal = Add(Request(20, 150, kLethalSeed));
    const RequestId younger = Add(Request(30 + position, 150, 2));
    const RequestId last = Add(Request(40 + position, 150, 3));
    Finish();
    EXPECT_EQ(faults_, 2);
    EXPECT_THAT(replies_[lethal].failure, FailsWith("while it ran alone: rank 0 died"));
    for (const RequestId id : {older, younger, last}) ExpectWhole(id);
  }
}

TEST_P(RecoveryTest, OneFaultConvictsNobodyAndIsForgiven) {
  const RequestId id = Add(Request(10, 500));
  for (int turns = 1; Turn(); ++turns) {
    if (turns % 50 == 0) Fail(/*from_outside=*/false);
  }
  EXPECT_GE(faults_, 7);
  ExpectWhole(id);
}

TEST_P(RecoveryTest, ARequestThatIsAlwaysKilledIsFailedInTheEnd) {
  const RequestId id = Add(Request(10, 400));
  while (scheduler_.NextStep()) Fail(/*from_outside=*/true);
  EXPECT_EQ(faults_, 4);
  EXPECT_EQ(replies_[id].ending, Ending::kFailed);
}

TEST_P(RecoveryTest, APausedRequestFreesItsSlotAndKeepsItsUsage) {
  for (int i = 0; i < limits_.slots; ++i) Add(Request(100 + i, 300));
  const RequestId waiting = Add(Request(5, 5));
  while (replies_[0].tokens.empty()) Turn();
  scheduler_.SetPaused(0, true);
  for (size_t in_flight = reports_.size(); in_flight > 0; --in_flight) Turn();
  const size_t tokens = replies_[0].tokens.size();
  while (!replies_[waiting].ending) Turn();
  EXPECT_FALSE(replies_[1].ending);
  EXPECT_EQ(replies_[0].tokens.size(), tokens);
  scheduler_.SetPaused(0, false);
  Finish();
  ExpectWhole(0);
  EXPECT_EQ(replies_[0].cached_tokens, 0) << "its own pages are no saving";
}

TEST_P(RecoveryTest, RequestsThatAreHeldBackCanEnd) {
  for (int i = 0; i < 3; ++i) Add(Request(5 + i, 50));
  Turn();
  Fail(/*from_outside=*/false);
  Turn();
  EXPECT_EQ(scheduler_.status().queued, 2);
  scheduler_.Cancel(1);
  scheduler_.FailAll(absl::UnavailableError("stopping"));
  EXPECT_EQ(replies_[1].ending, Ending::kCancelled);
  for (const RequestId id : {0, 2}) EXPECT_THAT(replies_[id].failure, FailsWith("stopping"));
}

INSTANTIATE_TEST_SUITE_P(Stages, RecoveryTest,
                         ::testing::Combine(::testing::Values(1, 3), ::testing::Bool()));

}  // namespace
}  // namespace yoke::testing

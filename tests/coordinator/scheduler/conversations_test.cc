// What is reused between requests. The rig checks that every reply is still the right one.
#include "common/op_limits.h"
#include "tests/coordinator/scheduler/rig.h"

namespace yoke::testing {
namespace {

constexpr SchedulerLimits Tight(int parked_pages) {
  SchedulerLimits limits = kLimits;
  limits.kv_pages = 8;
  limits.parked_pages = parked_pages;
  return limits;
}

// Runs a request to its end, and returns the number of tokens that it reused.
int Reused(Rig& rig, std::vector<int32_t> prompt, const std::vector<int32_t>& more = {}) {
  prompt.insert(prompt.end(), more.begin(), more.end());
  const RequestId id = rig.Add({.prompt = prompt, .max_tokens = 3});
  rig.Drain();
  return rig.replies[id].cached_tokens;
}

TEST(ConversationsTest, ARequestResumesFromItsFirstChange) {
  Rig rig;
  rig.Add(Request(150, 20));
  rig.Drain();
  const std::vector<int32_t> history = rig.History(0);
  EXPECT_EQ(Reused(rig, history, {7, 7}), 169) << "the reply's last token never had a row";
  EXPECT_EQ(Reused(rig, rig.requests[0].prompt), 149) << "a regeneration needs the last logits";
  for (const int kept : {140, 128, 64, 63, 1}) {
    EXPECT_EQ(Reused(rig, {history.begin(), history.begin() + kept}, {999, 999}), kept);
  }
  EXPECT_EQ(Reused(rig, history, {8}), 170);
}

TEST(ConversationsTest, ARetryReusesWhatACancelledPromptHadComputed) {
  Rig rig;
  rig.Add(Request(500, 1));
  rig.Send();
  rig.Cancel(0);
  EXPECT_EQ(Reused(rig, rig.requests[0].prompt), 256);
}

TEST(ConversationsTest, RequestsThatArriveTogetherComputeTheirCommonPagesOnce) {
  Rig rig;
  for (int seed = 0; seed < 4; ++seed) rig.Add(Request(5 * kPageTokens + 1, 9, seed));
  rig.Drain();
  EXPECT_EQ(rig.scheduler.status().prompt_tokens, 5 * kPageTokens + 4);
}

TEST(ConversationsTest, IdleOnesAreParkedWhileThereIsRoom) {
  for (const auto& [parked_pages, reused] : {std::pair(0, 0), {6, 2 * kPageTokens}, {16, 302}}) {
    Rig rig(Tight(parked_pages));
    for (const int length : {300, 250, 500}) Reused(rig, Request(length, 0).prompt);
    EXPECT_EQ(Reused(rig, rig.History(0)), reused) << parked_pages;
  }
}

TEST(ConversationsTest, APreemptedSequenceIsParkedAndResumed) {
  Rig rig(Tight(8));
  rig.Add(Request(10, 400, 1));
  rig.Add(Request(11, 400, 2));
  rig.Drain();
  EXPECT_EQ(rig.scheduler.status().preemptions, 1);
  EXPECT_LE(rig.scheduler.status().prompt_tokens, 21 + kLimits.steps_ahead + 1);
  EXPECT_EQ(rig.replies[1].cached_tokens, 0);
}

TEST(ConversationsTest, ScoringComputesEveryRow) {
  Rig rig;
  TokenRequest request = Request(200, 2);
  request.score_prompt = true;
  for (int round = 0; round < 2; ++round) {
    rig.Add(request);
    rig.Drain();
  }
  EXPECT_EQ(rig.scheduler.status().prompt_tokens, 400);
  EXPECT_EQ(Reused(rig, request.prompt), 199);
}

}  // namespace
}  // namespace yoke::testing

// What is reused between requests. The rig checks that every reply is still the right one.
#include "common/base/op_limits.h"
#include "tests/coordinator/scheduler/rig.h"

namespace yoke::testing {
namespace {

constexpr SchedulerLimits Tight(int ram_pages) {
  SchedulerLimits limits = kLimits;
  limits.kv_pages = 8;
  limits.ram_pages = ram_pages;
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

TEST(ConversationsTest, TheNextPromptDoesNotWaitForTheLastReplysCheckpoint) {
  SchedulerLimits limits = kLimits;
  limits.has_state = true;
  limits.checkpoints = 8;
  Rig rig(limits);
  rig.Add(Request(150, 20));
  rig.Drain();
  rig.Add(Request(30, 1));
  const std::optional<internal::Step> step = rig.scheduler.NextStep();
  ASSERT_TRUE(step);
  EXPECT_EQ(step->chunks_size(), 1);
  EXPECT_EQ(step->state_copies_size(), 0);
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
  for (const auto& [ram_pages, reused] : {std::pair(0, 0), {6, 2 * kPageTokens}, {16, 302}}) {
    Rig rig(Tight(ram_pages));
    for (const int length : {300, 250, 500}) Reused(rig, Request(length, 0).prompt);
    EXPECT_EQ(Reused(rig, rig.History(0)), reused) << ram_pages;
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

TEST(ConversationsTest, IdlePagesLeaveTheirRoomToExpertsWhileOthersDecode) {
  SchedulerLimits limits = kLimits;
  limits.ram_pages = 16;
  limits.idle_pages = 2;
  Rig rig(limits);
  Reused(rig, Request(400, 0).prompt);
  rig.Add(Request(5, 20));
  int freed = 0;
  for (int i = 0; i < 10; ++i) {
    const internal::Step step = rig.scheduler.NextStep().value_or(internal::Step());
    freed += step.freed_pages_size();
    rig.reports.push_back(rig.ranks.Run(step));
    rig.FinishStep();
  }
  EXPECT_EQ(freed, 7 - 2);
  EXPECT_EQ(Reused(rig, rig.History(0)), 402);
}

// Messages end in this token, and so do replies.
class CheckpointsTest : public ::testing::Test {
 protected:
  static constexpr int32_t kEnd = 999;

  static SchedulerLimits WithState(int checkpoints) {
    SchedulerLimits limits = Tight(64);
    limits.has_state = true;
    limits.checkpoints = checkpoints;
    return limits;
  }

  static std::vector<int32_t> Chat(std::initializer_list<int> lengths) {
    std::vector<int32_t> tokens;
    for (const int length : lengths) {
      tokens.insert(tokens.end(), length - 1, length);
      tokens.push_back(kEnd);
    }
    tokens.insert(tokens.end(), {1, 2, 3});
    return tokens;
  }

  // The reply stops at its tenth token, while further steps are under way.
  static int Turn(Rig& rig, std::vector<int32_t> prompt, bool continues = false) {
    TokenRequest request = {
        .prompt = std::move(prompt), .max_tokens = 10, .continues_turn = continues};
    request.stop_tokens = {kEnd, Expected(request, rig.limits).tokens.back()};
    request.max_tokens.reset();
    const RequestId id = rig.Add(request);
    rig.Drain();
    return rig.replies[id].cached_tokens;
  }
};

TEST_F(CheckpointsTest, ATurnResumesFromTheBoundaryBeforeItsFirstChange) {
  Rig rig(WithState(32));
  EXPECT_EQ(Turn(rig, Chat({100, 50})), 0);
  std::vector<int32_t> follow_up = rig.History(0);
  follow_up.push_back(7);
  EXPECT_EQ(Turn(rig, follow_up), std::ssize(follow_up) - 2) << "the stop token never had a row";
  EXPECT_EQ(Turn(rig, Chat({100, 50})), 152) << "a regeneration";
  EXPECT_EQ(Turn(rig, Chat({100, 50, 20, 30})), 150) << "a history without its reasoning";
  EXPECT_EQ(Turn(rig, Chat({100, 51})), 100) << "an edited message";
}

TEST_F(CheckpointsTest, AMessageMayEndWithATokenThatStopsNoReply) {
  Rig rig(WithState(32));
  const auto reused = [&](std::vector<int32_t> prompt) {
    const RequestId id =
        rig.Add({.prompt = std::move(prompt), .max_tokens = 10, .message_end = kEnd});
    rig.Drain();
    return rig.replies[id].cached_tokens;
  };
  EXPECT_EQ(reused(Chat({100, 50})), 0);
  EXPECT_EQ(reused(Chat({100, 50, 20, 30})), 150) << "a history without its reasoning";
  EXPECT_EQ(reused(Chat({100, 51})), 100) << "an edited message";
}

TEST_F(CheckpointsTest, ACommonStartGetsOneWhenASecondPromptPartsFromIt) {
  Rig rig(WithState(32));
  std::vector<int32_t> prompt(300, 5);
  for (const int reused : {0, 0, 200}) {
    ++prompt[200];
    EXPECT_EQ(Reused(rig, prompt), reused);
  }
}

TEST_F(CheckpointsTest, ABusyConversationGivesUpItsOldOnesAndNotAQuietOnesLast) {
  Rig rig(WithState(12));
  Turn(rig, Chat({70}));
  std::vector<int32_t> busy = Chat({9});
  for (int turn = 0; turn < 25; ++turn) {
    EXPECT_GE(Turn(rig, busy), turn == 0 ? 0 : std::ssize(busy) - 3);
    busy = rig.History(turn + 1);
    busy.insert(busy.end(), {8, kEnd});
  }
  EXPECT_EQ(Turn(rig, Chat({70})), 72);
}

TEST_F(CheckpointsTest, TheUsersLastMessageKeepsItsOneThroughManyToolRounds) {
  for (const int checkpoints : {6, 32}) {
    Rig rig(WithState(checkpoints));
    Turn(rig, Chat({40, 30}));
    for (int round = 0; round < 20; ++round) {
      std::vector<int32_t> prompt = rig.History(round);
      const auto computed = std::ssize(prompt) - 1;
      prompt.insert(prompt.end(), {8, kEnd, 1, 2, 3});
      EXPECT_EQ(Turn(rig, prompt, true), computed);
    }
    EXPECT_EQ(Turn(rig, Chat({40, 30, 20, 10})), 70) << "the rounds without their reasoning";
  }
}

TEST_F(CheckpointsTest, ShortSideRequestsMakeWayForEachOther) {
  SchedulerLimits limits = WithState(6);
  limits.context = 4096;
  limits.kv_pages = 64;
  Rig rig(limits);
  Turn(rig, Chat({900, 900, 900}));
  for (const int length : {5, 6, 7}) Turn(rig, Chat({length, 4}));
  EXPECT_EQ(Turn(rig, Chat({900, 900, 900, 20, 10})), 2700);
}

TEST_F(CheckpointsTest, AShortConversationOutlastsAnyNumberOfSideRequests) {
  for (const bool keeps_reasoning : {false, true}) {
    Rig rig(WithState(6));
    Turn(rig, Chat({20, 10}));
    EXPECT_EQ(Turn(rig, Chat({20, 10, 5, 15})), 30);
    for (int side = 0; side < 12; ++side) {
      EXPECT_EQ(Turn(rig, Chat({100, 40 + side})), side == 0 ? 0 : 100) << "their system prompt";
    }
    std::vector<int32_t> next = keeps_reasoning ? rig.History(1) : Chat({20, 10, 5, 15, 6});
    next.push_back(7);
    EXPECT_EQ(Turn(rig, next), keeps_reasoning ? std::ssize(next) - 2 : 50);
  }
}

TEST_F(CheckpointsTest, ARetryReusesWhatACancelledPromptHadComputed) {
  Rig rig(WithState(4));
  rig.Add(Request(500, 1));
  rig.Send();
  rig.Cancel(0);
  EXPECT_EQ(Reused(rig, rig.requests[0].prompt), 256);
}

TEST_F(CheckpointsTest, OnlyRequestsWithTheSameSaltSharePagesAndCheckpoints) {
  for (const SchedulerLimits& limits : {Tight(64), WithState(32)}) {
    Rig rig(limits);
    const auto add = [&](const char* salt) {
      return rig.Add({.prompt = Chat({100, 50}), .max_tokens = 3, .cache_salt = salt});
    };
    add("a"), add("b");  // Neither may wait for the other's pages.
    EXPECT_THAT(rig.Send()[1], ::testing::ElementsAre(25, 103));
    rig.Drain();
    for (const char* salt : {"", "a", "ab", "b", ""}) {
      add(salt);
      rig.Drain();
    }
    std::vector<int> reused(rig.replies.size());
    std::ranges::transform(rig.replies, reused.begin(), &Reply::cached_tokens);
    EXPECT_THAT(reused, ::testing::ElementsAre(0, 0, 0, 152, 0, 152, 152));
  }
}

TEST_F(CheckpointsTest, SamplesComputeTheirPromptOnceAndEvictNoConversation) {
  for (const int length : {20, 300}) {
    SchedulerLimits limits = WithState(8);
    limits.kv_pages = 32;
    Rig rig(limits);
    Turn(rig, Chat({70}));
    const int64_t before = rig.scheduler.status().prompt_tokens;
    for (int seed = 0; seed < 16; ++seed) {
      TokenRequest sample = Request(length, 30, seed);
      sample.group = 1;
      rig.Add(sample);
    }
    rig.Drain();
    EXPECT_EQ(rig.scheduler.status().prompt_tokens - before, length + 15);
    EXPECT_EQ(Turn(rig, Chat({70})), 72);
  }
}

TEST_F(CheckpointsTest, EachPromptOfAGroupKeepsItsReply) {
  Rig rig(WithState(8));
  for (const int length : {20, 21}) {
    TokenRequest request = Request(length, 5);
    request.group = 1;
    rig.Add(request);
  }
  rig.Drain();
  EXPECT_EQ(Reused(rig, rig.History(0)), 24);
  EXPECT_EQ(Reused(rig, rig.History(1)), 25);
}

TEST_F(CheckpointsTest, APreemptedSequenceResumesFromItsLastToken) {
  Rig rig(WithState(6));
  rig.Add(Request(10, 400, 1));
  rig.Add(Request(11, 400, 2));
  rig.Drain();
  EXPECT_EQ(rig.scheduler.status().preemptions, 1);
  EXPECT_EQ(rig.scheduler.status().prompt_tokens, 10 + 11 + 1);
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

#include <cmath>

#include "coordinator/speculation/draft_sizer.h"
#include "coordinator/speculation/ngram_drafter.h"
#include "tests/coordinator/scheduler/rig.h"

namespace yoke::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

std::vector<int32_t> Proposed(const std::vector<int32_t>& tokens, int count) {
  return NgramDrafter().Propose(tokens, count).tokens;
}

TEST(NgramDrafterTest, ContinuesTheLongestMatchAndThenTheLatest) {
  EXPECT_THAT(Proposed({7}, 3), IsEmpty());
  EXPECT_THAT(Proposed({1, 2, 3, 4, 2}, 3), IsEmpty());
  EXPECT_THAT(Proposed({0, 1, 2, 3, 4, 1, 2, 5, 6, 0, 1, 2}, 2), ElementsAre(3, 4));
  EXPECT_THAT(Proposed({0, 1, 2, 3, 4, 1, 2, 5, 6, 9, 1, 2}, 2), ElementsAre(5, 6));
  EXPECT_THAT(Proposed({8, 9, 8, 9}, 5), ElementsAre(8, 9, 8, 9, 8));
}

TEST(NgramDrafterTest, LearnsFromTokensThatWereNeverDrafted) {
  const auto chance_after = [](bool are_right) {
    NgramDrafter drafter;
    std::vector<int32_t> tokens;
    for (int32_t i = 10; i < 1000; i += 10) {
      tokens.insert(tokens.end(), {i, i + 1, i + 2, i + 3, i, i + 1, are_right ? i + 2 : i + 4});
      if (are_right) tokens.push_back(i + 3);
      drafter.Propose(tokens, 0);
    }
    tokens.insert(tokens.end(), {1, 2, 3, 1, 2});
    return drafter.Propose(tokens, 1).chances.at(0);
  };
  EXPECT_GT(chance_after(true), 0.95);
  EXPECT_LT(chance_after(false), 0.05);
}

DraftSizer LoneSizer(bool at_a_loss = false) { return {{kMaxStepCheckpoints, at_a_loss}, 1}; }

// How much of a full draft is taken, if each token has that chance.
int Taken(const DraftSizer& sizer, double chance) {
  const Draft draft = {.chances = std::vector(kMaxStepCheckpoints, chance)};
  return sizer.Choose({&draft, 1}).depth();
}

// Tokens a second, where every draft token is right and a plain step takes a second.
double SpeedOfCopying(DraftSizer& sizer, double row_seconds) {
  double tokens = 0;
  double seconds = 0;
  for (int step = 0; step < 20000; ++step) {
    const int drafted = Taken(sizer, 1);
    const double taken = 1 + row_seconds * drafted;
    sizer.Learn(drafted, taken);
    tokens += 1 + drafted;
    seconds += taken;
  }
  return tokens / seconds;
}

TEST(DraftSizerTest, ShrinksToNothingWhileDraftsLoseAndGrowsBack) {
  DraftSizer sizer = LoneSizer();
  EXPECT_GT(SpeedOfCopying(sizer, 0.1), 0.98 * 8 / 1.7);
  for (const double row_seconds : {1.1, 2.0, 3.0}) {
    EXPECT_GT(SpeedOfCopying(sizer, row_seconds), 0.97) << row_seconds;
  }
  EXPECT_GT(SpeedOfCopying(sizer, 0.1), 2);  // It takes a while to try again.
  EXPECT_GT(SpeedOfCopying(sizer, 0.1), 0.98 * 8 / 1.7);
}

TEST(DraftSizerTest, FollowsTheChancesAndShrugsOffAnInterruption) {
  DraftSizer sizer = LoneSizer();
  SpeedOfCopying(sizer, 0.25);
  sizer.Learn(0, 1);
  sizer.Learn(7, 1000);
  EXPECT_EQ(Taken(sizer, 1), 0) << "all steps may have slowed down";
  sizer.Learn(0, 1);
  EXPECT_EQ(Taken(sizer, 1), 7);
  EXPECT_EQ(Taken(sizer, 0.02), 0);
}

TEST(DraftSizerTest, KeepsItsSizeWhenAllStepsChangeTogether) {
  for (const double factor : {0.2, 3.0, 5.0}) {
    DraftSizer sizer = LoneSizer();
    SpeedOfCopying(sizer, 0.3);
    int whole = 0;
    for (int step = 0; step < 200; ++step) {
      const int drafted = Taken(sizer, 0.95);
      sizer.Learn(drafted, factor * (1 + 0.3 * drafted));
      whole += drafted == 7 ? 1 : 0;
    }
    EXPECT_GT(whole, 185) << factor;
    EXPECT_NEAR(sizer.plain_seconds(), factor, 1e-9);
  }
}

TEST(DraftSizerTest, GoesOnDraftingWhenNoTwoPlainStepsAgree) {
  for (const bool at_a_loss : {false, true}) {
    DraftSizer sizer = LoneSizer(at_a_loss);
    int verify_batches = 0;
    for (int step = 0; step < 1000; ++step) {
      const int drafted = Taken(sizer, 1);
      sizer.Learn(drafted, drafted > 0 ? 1 : std::pow(5, (step - verify_batches) % 4));
      verify_batches += drafted > 0 ? 1 : 0;
    }
    EXPECT_GT(verify_batches, at_a_loss ? 950 : 850);
  }
}

TEST(DraftSizerTest, GivesTheRowsToTheLikeliestTokensOfAllSequences) {
  DraftSizer sizer({kMaxStepCheckpoints}, 4);
  for (int step = 0; step < 4; ++step) sizer.Learn(0, 1);
  const std::vector<Draft> drafts = {
      {.chances = std::vector(7, 0.7)}, {}, {.chances = std::vector(7, 0.9)}, {.chances = {0.99}}};
  EXPECT_THAT(sizer.Choose(drafts).tokens, ElementsAre(1, 0, 5, 1));
}

constexpr SchedulerLimits kDrafting = [] {
  SchedulerLimits limits = kLimits;
  limits.drafts.tokens = 4;
  limits.has_state = true;
  limits.checkpoints = 8;
  return limits;
}();

TEST(DraftingTest, ReportsTheGainThatTheStepsShow) {
  Rig rig(kDrafting);
  rig.ranks.row_seconds = 0.1;
  rig.Add(Request(10, 401, kEchoes));
  rig.Drain();
  const SchedulerStatus status = rig.scheduler.status();
  const DraftUse& use = status.drafts;
  EXPECT_GT(use.accepted_tokens, 50);
  EXPECT_EQ(status.steps, 401 - use.accepted_tokens + 1) << "the last only saves the checkpoint";
  EXPECT_NEAR(use.plain_seconds, 400, 1);
  EXPECT_NEAR(use.seconds, 400 - use.accepted_tokens + 0.1 * use.drafted_tokens, 1e-6);
}

TEST(DraftingTest, TextWithoutRepeatsKeepsRunningAhead) {
  Rig rig(kDrafting);
  rig.Add(Request(10, 100));
  for (int step = 0; step < 90; ++step) {
    rig.Send();
    EXPECT_EQ(std::ssize(rig.reports), kDrafting.steps_ahead);
    rig.FinishStep();
  }
  rig.Drain();
}

// Over plain steps, for replies of which no two tokens predict a third.
double SpeedWithHead(Rig& rig, int streams = 1) {
  const DraftUse before = rig.scheduler.status().drafts;
  for (int i = 0; i < 20; ++i) {
    for (int stream = 0; stream < streams; ++stream) rig.Add(Request(10, 401, rig.requests.size()));
    rig.Drain();
  }
  const double plain_seconds = 20 * 400 * (1 + rig.ranks.row_seconds * (streams - 1));
  return plain_seconds / (rig.scheduler.status().drafts.seconds - before.seconds);
}

TEST(DraftingTest, TheHeadDraftsOnlyWhileThatPays) {
  SchedulerLimits limits = kDrafting;
  limits.drafts = {.tokens = 7, .has_head = true};
  Rig rig(limits);
  rig.ranks.row_seconds = 0.25;
  rig.ranks.drafting_seconds = 0.05;
  constexpr double kBest = (1 + 0.8 + 0.64 + 0.512) / (1 + 3 * 0.3);
  rig.ranks.head_percent = 80;
  EXPECT_GT(SpeedWithHead(rig), 0.9 * kBest);
  rig.ranks.head_percent = 0;
  EXPECT_GT(SpeedWithHead(rig), 0.97);
  rig.ranks.head_percent = 80;
  EXPECT_GT(SpeedWithHead(rig), 0.9 * kBest);
  rig.ranks.drafting_seconds = 1;
  EXPECT_GT(SpeedWithHead(rig), 0.97);
}

TEST(DraftingTest, SeveralStreamsDraftTogetherOnlyWhileThatPays) {
  // The seven draft tokens of a step gain so many tokens for each stream, if four in five are
  // right.
  for (const auto& [streams, tokens] : {std::pair(2, 3.16), {3, 2.61}, {4, 2.28}}) {
    SchedulerLimits limits = kDrafting;
    limits.drafts = {.tokens = 7, .has_head = true, .sequences = kMaxDraftSequences};
    Rig rig(limits);
    rig.ranks.row_seconds = 0.15;
    rig.ranks.drafting_seconds = 0.05;
    const double plain_seconds = 1 + 0.15 * (streams - 1);
    const double seconds = plain_seconds + 7 * 0.15 + 0.05 * MaxMtpDepth(streams);
    rig.ranks.head_percent = 80;
    EXPECT_GT(SpeedWithHead(rig, streams), 0.9 * tokens * plain_seconds / seconds) << streams;
    rig.ranks.head_percent = 0;
    EXPECT_GT(SpeedWithHead(rig, streams), 0.97) << streams;
  }
}

TEST(DraftingTest, ConstrainedStreamsDraftTogetherButSlowMasksHoldNobodyUp) {
  SchedulerLimits limits = kDrafting;
  limits.drafts = {.tokens = 7, .at_a_loss = true, .has_head = true, .sequences = 2};
  Rig rig(limits);
  rig.ranks.head_percent = 100;
  TokenRequest constrained = Request(10, 400);
  constrained.constraint = std::make_shared<FakeConstraint>();
  const RequestId slow = rig.Add(constrained);
  const RequestId free = rig.Add(Request(11, 400));
  while (rig.replies[free].tokens.size() < 100) rig.Turn();
  EXPECT_GT(rig.replies[slow].tokens.size(), 20);

  const int64_t steps = rig.scheduler.status().steps;
  while (!rig.replies[free].ending) {  // No mask comes any more.
    rig.scheduler.StopWaitingForMasks();
    rig.Send();
    if (!rig.reports.empty()) rig.FinishStep();
  }
  EXPECT_LT(rig.scheduler.status().steps - steps, 100) << "the other stream still drafts";
  rig.Drain();
}

// As with most experts outside VRAM.
TEST(DraftingTest, AHeadThatGainsLittleKeepsItsGainAndOneThatLosesCostsLittle) {
  constexpr double kBest = 1.8 / 1.61;
  for (const auto& [percent, least] :
       {std::pair(0, 0.99), {30, 0.98}, {60, 0.98}, {80, 0.97 * kBest}}) {
    SchedulerLimits limits = kDrafting;
    limits.drafts = {.tokens = 7, .has_head = true};
    Rig rig(limits);
    rig.ranks.row_seconds = 0.55;
    rig.ranks.drafting_seconds = 0.06;
    rig.ranks.head_percent = percent;
    EXPECT_GT(SpeedWithHead(rig), least) << percent;
  }
}

TEST(DraftingTest, TheNextVerifyBatchStartsWhileTheLastStageVerifies) {
  for (const bool has_head : {false, true}) {
    SchedulerLimits limits = kDrafting;
    limits.stages = 2;
    limits.drafts = {.tokens = 3, .has_head = has_head};
    Rig rig(limits);
    rig.ranks.head_percent = 95;
    rig.Add(Request(10, 401, has_head ? 0 : kEchoes | kMostlyEchoes));
    int overlaps = 0;
    for (rig.Send(); !rig.reports.empty(); rig.Send()) {
      const auto is_verify_batch = [](const auto& report) { return report.outputs_size() == 4; };
      overlaps += std::ranges::count_if(rig.reports, is_verify_batch) == 2 ? 1 : 0;
      rig.FinishStep();
    }
    rig.Drain();
    EXPECT_GT(overlaps, 30) << has_head;
  }
}

TEST(DraftingTest, AReplyThatStopsInsideAVerifyBatchLeavesItsCheckpoint) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    SchedulerLimits limits = kDrafting;
    limits.stages = seed % 2 == 0 ? 1 : 2;
    limits.drafts = {.tokens = 3, .at_a_loss = true, .has_head = seed % 4 >= 2};
    Rig rig(limits);
    TokenRequest request = Request(10, 200, kEchoes | seed);
    request.stop_tokens = {Expected(request, limits).tokens.at(100)};
    const RequestId first = rig.Add(request);
    rig.Drain();
    request.prompt = rig.History(first);
    request.prompt.push_back(1);
    const RequestId second = rig.Add(request);
    rig.Drain();
    EXPECT_EQ(rig.replies[second].cached_tokens, std::ssize(request.prompt) - 2);
  }
}

}  // namespace
}  // namespace yoke::testing

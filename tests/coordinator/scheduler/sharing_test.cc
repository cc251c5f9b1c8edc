// One request cannot hurt the rest: not with many samples, and not with slow masks.
#include "tests/coordinator/scheduler/rig.h"

namespace yoke::testing {
namespace {

void AddSamples(Rig& rig, uint64_t group, int count, int prompt_length, int tokens) {
  for (int seed = 0; seed < count; ++seed) {
    TokenRequest sample = Request(prompt_length, tokens, seed);
    sample.group = group;
    rig.Add(sample);
  }
}

void RunSteps(Rig& rig, int steps) {
  const int64_t end = rig.scheduler.status().steps + steps;
  while (rig.scheduler.status().steps < end) ASSERT_TRUE(rig.Turn());
}

int64_t StepsToFinish(Rig& rig, RequestId id) {
  const int64_t start = rig.scheduler.status().steps;
  while (!rig.replies[id].ending && rig.Turn()) {
  }
  return rig.scheduler.status().steps - start;
}

TEST(FairnessTest, AShortRequestStartsAtOnceBesideManyLongSamples) {
  for (const bool has_state : {false, true}) {
    SchedulerLimits limits = kLimits;
    limits.has_state = has_state;
    limits.checkpoints = 6;
    Rig rig(limits);
    AddSamples(rig, 1, 32, 10, 100);
    RunSteps(rig, 20);
    const int64_t computed = rig.scheduler.status().prompt_tokens;
    EXPECT_LE(StepsToFinish(rig, rig.Add(Request(5, 1))), limits.steps_ahead);
    RunSteps(rig, 20);
    EXPECT_EQ(rig.scheduler.status().preemptions, 1);
    EXPECT_EQ(rig.scheduler.status().prompt_tokens, computed + 5 + 1) << "the sample lost nothing";
    rig.Drain();
  }
}

TEST(FairnessTest, SamplesGiveUpTheirPagesToo) {
  SchedulerLimits limits = kLimits;
  limits.slots = 8;
  limits.kv_pages = 12;
  Rig rig(limits);
  AddSamples(rig, 1, 4, 10, 400);
  RunSteps(rig, 130);
  EXPECT_LT(StepsToFinish(rig, rig.Add(Request(200, 1))), 25);
  rig.Drain();
}

TEST(FairnessTest, TwoGroupsGetHalfOfTheSlotsEach) {
  Rig rig;
  AddSamples(rig, 1, 8, 10, 200);
  RunSteps(rig, 20);
  AddSamples(rig, 2, 8, 11, 200);
  RunSteps(rig, 100);
  std::map<uint64_t, int> advancing;
  for (size_t id = 0; id < rig.replies.size(); ++id) {
    if (rig.replies[id].tokens.size() > 50) ++advancing[rig.requests[id].group];
  }
  EXPECT_EQ(advancing, (std::map<uint64_t, int>{{1, 2}, {2, 2}}));
  EXPECT_EQ(rig.scheduler.status().preemptions, 2);
  rig.Drain();
}

TEST(FairnessTest, GroupsTakeTurnsInASingleSlot) {
  SchedulerLimits limits = kLimits;
  limits.slots = 1;
  Rig rig(limits);
  AddSamples(rig, 1, 8, 10, 20);
  AddSamples(rig, 2, 8, 11, 20);
  StepsToFinish(rig, rig.Add(Request(5, 1)));
  for (RequestId id = 0; id < 16; ++id) EXPECT_EQ(rig.replies[id].ending.has_value(), id % 8 == 0);
  StepsToFinish(rig, 2);
  EXPECT_TRUE(rig.replies[9].ending);
  rig.Drain();
}

TEST(FairnessTest, SingleRequestsAreNotPreemptedForALaterOne) {
  Rig rig;
  for (int i = 0; i < 2 * kLimits.slots; ++i) rig.Add(Request(10 + i, 50));
  rig.Drain();
  EXPECT_EQ(rig.scheduler.status().preemptions, 0);
}

RequestId AddConstrained(Rig& rig, int tokens) {
  TokenRequest request = Request(10, tokens);
  request.constraint = std::make_shared<FakeConstraint>();
  return rig.Add(request);
}

TEST(MasksTest, TheQuickerItsMasksTheMoreStepsASequenceJoins) {
  for (const auto& [mask_seconds, tokens] : {std::pair(0.01, 120), {0.3, 60}, {0.9, 30}}) {
    Rig rig;
    rig.mask_seconds = mask_seconds;
    const RequestId constrained = AddConstrained(rig, 200);
    rig.Add(Request(11, 200));
    RunSteps(rig, 20);
    const size_t before = rig.replies[constrained].tokens.size();
    RunSteps(rig, 120);
    EXPECT_EQ(rig.replies[constrained].tokens.size() - before, tokens) << mask_seconds;
    rig.Drain();
  }
}

TEST(MasksTest, AMaskThatIsLateHoldsOthersUpForATenthOfAStepOnce) {
  Rig rig;
  const RequestId constrained = AddConstrained(rig, 200);
  const RequestId other = rig.Add(Request(11, 200));
  RunSteps(rig, 20);
  rig.Send();
  while (!rig.reports.empty()) rig.FinishStep();
  const std::vector<MaskJob> late = rig.scheduler.TakeMaskJobs();
  ASSERT_EQ(late.size(), 1);
  EXPECT_TRUE(rig.Send().empty());
  EXPECT_EQ(rig.scheduler.MaskPatienceSeconds(), 0.1);

  rig.scheduler.StopWaitingForMasks();
  EXPECT_EQ(std::ssize(rig.Send()), kLimits.steps_ahead);
  StepsToFinish(rig, other);
  EXPECT_TRUE(rig.replies[other].ending);
  EXPECT_FALSE(rig.replies[constrained].ending);
  rig.scheduler.SetMask(ComputeMask(late[0]));
  rig.Drain();
}

TEST(MasksTest, APromptRunsUpToItsLastRowWithoutTheFirstMask) {
  Rig rig;
  AddConstrained(rig, 5);
  EXPECT_EQ(rig.Send(), std::vector(1, std::vector{9}));
  rig.Drain();
}

TEST(MasksTest, AFailureOrAForbiddenTokenFailsOnlyItsRequest) {
  Rig rig;
  for (int i = 0; i < 2; ++i) rig.stopped_early[AddConstrained(rig, 5)] = Ending::kFailed;
  rig.Add(Request(11, 20));
  rig.Send();
  ASSERT_EQ(rig.scheduler.TakeMaskJobs().size(), 2);
  rig.scheduler.SetMask({0, absl::InternalError("out of memory")});
  rig.scheduler.SetMask({1, std::vector<ConstraintState>(1)});
  rig.Drain();
  EXPECT_THAT(rig.replies[0].failure, FailsWith("out of memory"));
  EXPECT_THAT(rig.replies[1].failure, FailsWith("no token that the reply's form allows"));
}

}  // namespace
}  // namespace yoke::testing

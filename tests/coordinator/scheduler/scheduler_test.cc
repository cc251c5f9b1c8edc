#include "coordinator/scheduler/scheduler.h"

#include <cmath>
#include <random>

#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"
#include "coordinator/scheduler/validation.h"
#include "tests/coordinator/scheduler/rig.h"
#include "tests/support/status_matchers.h"

namespace yoke::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

TEST(SchedulerTest, DecodesAheadOfTheReportsButNotPastMaxTokens) {
  Rig rig;
  rig.Add(Request(10, 4));
  EXPECT_THAT(rig.Send(), ElementsAre(ElementsAre(10), ElementsAre(1), ElementsAre(1)));
  rig.FinishStep();
  EXPECT_THAT(rig.Send(), ElementsAre(ElementsAre(1)));
  rig.FinishStep();
  EXPECT_THAT(rig.Send(), IsEmpty());
  rig.Drain();
}

TEST(SchedulerTest, CutsALongPromptIntoWholeStepsAndQueuesFewOfThem) {
  Rig rig;
  rig.Add(Request(300, 1));
  EXPECT_THAT(rig.Send(), ElementsAre(ElementsAre(128), ElementsAre(128)));
  rig.FinishStep();
  EXPECT_THAT(rig.Send(), ElementsAre(ElementsAre(44)));
  rig.Drain();
}

TEST(SchedulerTest, PutsShortPromptsInOneStep) {
  Rig rig;
  for (const int length : {30, 40, 50, 60}) rig.Add(Request(length, 1));
  EXPECT_THAT(rig.Send(), ElementsAre(ElementsAre(30, 40, 50, 8), ElementsAre(52)));
  rig.Drain();
}

TEST(SchedulerTest, AShortPromptOvertakesALongOneWhichKeepsHalfOfEachStep) {
  Rig rig;
  rig.Add(Request(500, 1));
  rig.Send();
  for (const int length : {90, 20}) rig.Add(Request(length, 1));
  rig.FinishStep();
  EXPECT_THAT(rig.Send(), ElementsAre(ElementsAre(20, 44, 64)));
  rig.Drain();
}

TEST(SchedulerTest, UsesSmallerChunksBesideDecoding) {
  Rig rig;
  rig.Add(Request(5, 100));
  rig.Send();
  rig.Add(Request(300, 1));
  rig.FinishStep();
  EXPECT_THAT(rig.Send(), ElementsAre(ElementsAre(1, 32)));
  rig.Drain();
}

TEST(SchedulerTest, DropsWhatWasDrawnAfterAStopToken) {
  Rig rig;
  TokenRequest request = Request(10, 50);
  request.stop_tokens = {Expected(request, kLimits).tokens[5]};
  rig.Add(request);
  rig.Drain();
  EXPECT_EQ(rig.replies[0].ending, Ending::kStopToken);
  EXPECT_EQ(rig.scheduler.status().generated_tokens, 6);
}

TEST(SchedulerTest, EndsWithLengthAtTheContext) {
  Rig rig;
  rig.Add(Request(500, std::nullopt));
  rig.Add(Request(511, std::numeric_limits<int>::max()));
  rig.Drain();
  EXPECT_EQ(rig.replies[0].tokens.size(), 12);
  EXPECT_EQ(rig.replies[1].tokens.size(), 1);
}

TEST(SchedulerTest, ScoresAPromptThatFillsTheContext) {
  Rig rig;
  for (const int length : {512, 1}) {
    TokenRequest request = Request(length, 0);
    request.score_prompt = true;
    rig.Add(request);
  }
  rig.Add(Request(20, 0));
  rig.Drain();
  EXPECT_EQ(rig.replies[0].scored.size(), 511);
  EXPECT_EQ(rig.scheduler.status().prompt_tokens, 511);
}

TEST(SchedulerTest, CancellingFreesAtOnceInTheQueueThePromptAndDecoding) {
  SchedulerLimits limits = kLimits;
  limits.slots = 2;
  Rig rig(limits);
  const RequestId decoding = rig.Add(Request(5, 100));
  const RequestId in_prompt = rig.Add(Request(400, 100));
  const RequestId queued = rig.Add(Request(6, 100));
  rig.Send();
  rig.FinishStep();
  EXPECT_EQ(rig.scheduler.status().queued, 1);
  EXPECT_EQ(rig.scheduler.status().kv_pages_used, 1 + 7);
  for (const RequestId id : {queued, in_prompt, decoding, decoding}) rig.Cancel(id);
  EXPECT_EQ(rig.scheduler.status().kv_pages_used, 0);
  EXPECT_THAT(rig.Send(), IsEmpty());
  rig.Add(Request(70, 9));
  rig.Drain();
}

TEST(SchedulerTest, TheYoungestGivesWayWhenPagesRunOut) {
  SchedulerLimits limits = kLimits;
  limits.kv_pages = 8;
  Rig rig(limits);
  rig.Add(Request(10, 400, 1));
  rig.Add(Request(10, 400, 2));
  for (rig.Send(); rig.scheduler.status().preemptions == 0; rig.Send()) rig.FinishStep();
  EXPECT_GT(rig.replies[1].tokens.size(), 200) << "pages are granted only as they are needed";
  for (; !rig.replies[0].ending; rig.Send()) rig.FinishStep();
  EXPECT_FALSE(rig.replies[1].ending);
  rig.Drain();
  EXPECT_EQ(rig.scheduler.status().preemptions, 1);
}

TEST(SchedulerTest, ANonFiniteOutputFailsOnlyItsRequest) {
  Rig rig;
  rig.Add(Request(10, 20));
  rig.Add(Request(11, 20));
  rig.Send();
  rig.reports[1].mutable_outputs(0)->set_logprob(NAN);
  rig.stopped_early[0] = Ending::kFailed;
  rig.Drain();
  EXPECT_THAT(rig.replies[0].failure, FailsWith("position 11 is not a finite number"));
}

TEST(SchedulerTest, RefusesAReportThatDoesNotMatch) {
  Rig rig;
  rig.Add(Request(10, 20));
  rig.Send();
  EXPECT_THAT(rig.scheduler.Report(rig.reports[1]), FailsWith("step 1 out of turn"));
  rig.reports[0].add_outputs();
  EXPECT_THAT(rig.scheduler.Report(rig.reports[0]), FailsWith("2 tokens for step 0, not 1"));
  rig.scheduler.FailAll(absl::UnavailableError("gone"));
  EXPECT_THAT(rig.replies[0].failure, FailsWith("gone"));
}

TEST(SchedulerTest, EveryRequestGetsExactlyItsTokensUnderRandomLoad) {
  int64_t preemptions = 0;
  int64_t cached_tokens = 0;
  DraftUse drafts;
  for (unsigned seed = 0; seed < 2300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto draw = [&](int low, int high) {
      return std::uniform_int_distribution(low, high)(random);
    };
    SchedulerLimits limits{.vocabulary = 300, .context = draw(2, 400), .slots = draw(1, 6)};
    limits.kv_pages = DivideUp(limits.context, kPageTokens) + draw(0, 5);
    limits.ram_pages = draw(0, 1) * draw(1, 12);
    limits.step_rows = limits.slots + draw(0, 1) * draw(0, 150);
    limits.prefill_rows_beside_decoding = draw(1, 64);
    limits.steps_ahead = draw(1, 4);
    limits.prefill_steps_ahead = draw(1, 2);
    limits.stages = seed % 2 == 0 ? 1 : draw(2, 8);
    limits.fewest_pipelined_rows = draw(1, 40);
    limits.idle_pages = draw(0, 3);
    limits.has_state = seed % 3 == 0;
    limits.checkpoints = limits.has_state ? draw(0, 12) : 0;
    if (seed >= 900) {
      limits.drafts = {std::min(draw(1, kMaxStepCheckpoints), limits.step_rows - 1), seed % 5 != 0,
                       seed % 7 < 3};
      limits.drafts.sequences =
          std::min(kMaxDraftSequences, limits.step_rows - limits.drafts.tokens);
    }
    const bool has_extras = seed >= 2000;
    if (has_extras && seed % 4 == 0) limits.drafts = {};
    Rig rig(limits);
    for (int turn = 0; turn < 500; ++turn) {
      if (draw(0, limits.drafts.tokens > 0 ? 60 : 24) == 0) {
        TokenRequest request =
            Request(draw(1, draw(1, limits.context - 1)), std::nullopt, random());
        for (int32_t& token : request.prompt) token = draw(0, limits.vocabulary - 1);
        if (!rig.requests.empty() && draw(0, 2) != 0) {
          const std::vector<int32_t> earlier =
              rig.History(draw(0, static_cast<int>(rig.requests.size()) - 1));
          const auto common = static_cast<int>(std::min(earlier.size(), request.prompt.size()));
          std::copy_n(earlier.begin(), draw(0, 1) == 0 ? common : draw(0, common),
                      request.prompt.begin());
        }
        if (draw(0, 1) == 0) request.max_tokens = draw(0, 1) * draw(1, 200);
        if (draw(0, 1) == 0) request.stop_tokens = {draw(0, 299), draw(0, 299)};
        request.score_prompt = draw(0, 3) == 0;
        request.top_logprobs = draw(0, 2);
        if (limits.drafts.tokens > 0) request.sampling.seed |= kEchoes;
        if (has_extras) {
          request.group = draw(0, 2);
          request.cache_salt = std::string(draw(0, 3) / 3, 's');
        }
        for (int samples = request.group != 0 ? draw(1, 5) : 1; samples > 0; --samples) {
          const bool is_constrained = has_extras && draw(0, 3) == 0;
          request.constraint = is_constrained ? std::make_shared<FakeConstraint>() : nullptr;
          rig.Add(request);
          ++request.sampling.seed;
        }
      }
      const int count = static_cast<int>(rig.requests.size());
      if (count > 0 && draw(0, 79) == 0) rig.Cancel(draw(0, count - 1));
      if (has_extras && count > 0) {
        if (draw(0, 9) == 0) rig.scheduler.SetPaused(draw(0, count - 1), draw(0, 2) == 0);
        rig.mask_seconds = draw(0, 2) * 0.4;
        if (draw(0, 1) == 0) rig.FinishMasks();
        if (draw(0, 5) == 0) rig.scheduler.StopWaitingForMasks();
      }
      if (draw(0, 3) != 0) rig.Send();
      if (!rig.reports.empty() && draw(0, 3) != 0) rig.FinishStep();
    }
    for (RequestId id = 0; id < std::ssize(rig.requests); ++id) rig.scheduler.SetPaused(id, false);
    rig.Drain();
    preemptions += rig.scheduler.status().preemptions;
    cached_tokens += rig.scheduler.status().cached_tokens;
    drafts.drafted_tokens += rig.scheduler.status().drafts.drafted_tokens;
    drafts.accepted_tokens += rig.scheduler.status().drafts.accepted_tokens;
  }
  EXPECT_GT(drafts.accepted_tokens, 5000);
  EXPECT_GT(drafts.drafted_tokens - drafts.accepted_tokens, 5000);
  EXPECT_GT(cached_tokens, 10000);
  EXPECT_GT(preemptions, 100);
}

constexpr SchedulerLimits kThreeStages = [] {
  SchedulerLimits limits = kLimits;
  limits.slots = 8;
  limits.stages = 3;
  limits.fewest_pipelined_rows = 16;
  return limits;
}();

TEST(PipelineTest, APromptIsCutSoThatEveryStageHasAChunk) {
  Rig rig(kThreeStages);
  rig.Add(Request(120, 5));
  EXPECT_EQ(rig.Send(), std::vector(4, std::vector{20}));
  rig.Drain();
  rig.Add(Request(20, 1));
  EXPECT_THAT(rig.Send(), ElementsAre(ElementsAre(16), ElementsAre(4)));
  rig.Drain();
}

TEST(PipelineTest, SequencesDecodeInAGroupForEachStage) {
  Rig rig(kThreeStages);
  for (int i = 0; i < 6; ++i) rig.Add(Request(1 + 3 * i, 50, i));
  for (int turn = 0; turn < 100; ++turn) {
    for (const std::vector<int>& shape : rig.Send()) {
      EXPECT_TRUE(turn < 10 || shape.size() <= 2);
    }
    EXPECT_GE(rig.reports.size(), 3) << "a stage has nothing to do";
    rig.FinishStep();
  }
  for (const Reply& reply : rig.replies) EXPECT_GE(reply.tokens.size(), 20);
  rig.Drain();
}

TEST(PipelineTest, ALoneSequenceStillRunsAhead) {
  Rig rig(kThreeStages);
  rig.Add(Request(5, 50));
  EXPECT_THAT(rig.Send(), ElementsAre(ElementsAre(5), ElementsAre(1), ElementsAre(1)));
  rig.Drain();
}

TEST(ValidationTest, NamesTheFaultAndTheNumbers) {
  const auto check = [](const TokenRequest& request) {
    return ValidateRequest(request, 1000, 512);
  };
  EXPECT_THAT(check(Request(0, 1)), FailsWith("the prompt is empty"));
  EXPECT_THAT(check(Request(513, 0)), FailsWith("prompt is too long: 513 tokens > 512 maximum"));
  EXPECT_THAT(
      check(Request(512, 1)),
      FailsWith("512 tokens > 511 maximum; this model's maximum context length is 512 tokens"));
  EXPECT_TRUE(absl::IsOutOfRange(check(Request(513, 1))));
  EXPECT_THAT(check(Request(1, -1)), FailsWith("max_tokens is -1"));
  EXPECT_THAT(check({.prompt = {1, 1000}}), FailsWith("token id 1000 at index 1 of the prompt"));
  EXPECT_THAT(check({.prompt = {-1}}), FailsWith("ids 0 to 999"));
  EXPECT_THAT(check({.prompt = {1}, .stop_tokens = {1000}}), FailsWith("of the stop tokens"));
  EXPECT_THAT(check({.prompt = {1}, .top_logprobs = 21}), FailsWith("top_logprobs is 21"));

  const auto sample = [&](const SamplingOptions& sampling) {
    return check({.prompt = {1}, .sampling = sampling});
  };
  EXPECT_THAT(sample({.repetition_penalty = 0}), FailsWith("repetition_penalty is 0"));
  EXPECT_THAT(sample({.presence_penalty = 3}), FailsWith("presence_penalty is 3"));
  EXPECT_THAT(sample({.frequency_penalty = NAN}), FailsWith("frequency_penalty is nan"));
  EXPECT_THAT(sample({.temperature = INFINITY}), FailsWith("temperature is inf"));
  EXPECT_THAT(sample({.top_k = -2}), FailsWith("top_k is -2"));
  EXPECT_THAT(sample({.top_p = 1.1F}), FailsWith("top_p is 1.1, but must be from 0 to 1"));
  EXPECT_THAT(sample({.min_p = -0.5F}), FailsWith("min_p is -0.5"));
  EXPECT_OK(sample({.logit_bias = {{0, -100}, {999, 100}}}));
  EXPECT_THAT(sample({.logit_bias = {{1000, 1}}}), FailsWith("token id 1000 in logit_bias"));
  EXPECT_THAT(sample({.logit_bias = {{-1, 1}}}), FailsWith("token id -1 in logit_bias"));
  EXPECT_THAT(sample({.logit_bias = {{7, 101}}}), FailsWith("logit_bias of token 7 is 101"));
  EXPECT_THAT(sample({.logit_bias = {{7, NAN}}}), FailsWith("logit_bias of token 7 is nan"));
  SamplingOptions many;
  for (int token = 0; token <= kMaxLogitBiases; ++token) many.logit_bias[token] = 1;
  EXPECT_THAT(sample(many), FailsWith("1025 tokens, but may have at most 1024"));
}

TEST(SchedulerTest, SendsDegenerateSamplingAsGreedy) {
  for (const SamplingOptions& sampling : {SamplingOptions{.temperature = 1e-40F}, {.top_p = 0}}) {
    Rig rig;
    rig.Add({.prompt = {1}, .sampling = sampling});
    const internal::Step step = rig.scheduler.NextStep().value_or(internal::Step());
    ASSERT_EQ(step.admissions_size(), 1);
    EXPECT_EQ(step.admissions(0).sampling().temperature(), 0);
    EXPECT_EQ(step.admissions(0).sampling().top_p(), 1);
  }
}

}  // namespace
}  // namespace yoke::testing

// The choice of a prompt's path, through a scheduler whose ranks report invented times.
#include <cmath>

#include "tests/coordinator/scheduler/rig.h"

namespace yoke::testing {
namespace {

constexpr SchedulerLimits kLong = {.vocabulary = 100000,
                                   .context = 65536,
                                   .slots = 4,
                                   .kv_pages = 1024,
                                   .step_rows = 8192,
                                   .prefill_rows_beside_decoding = 2048,
                                   .reuses_prefixes = false};

v1::PromptOption Option(v1::PromptPath path, int chunk_rows, double tokens_per_second) {
  v1::PromptOption option;
  option.set_path(path);
  option.set_chunk_rows(chunk_rows);
  for (int power = 0; power <= 17; ++power)
    option.add_seconds(std::ldexp(1, power) / tokens_per_second);
  return option;
}

// Published for two 2080 Ti by Niko1221/Strata, at 2K and at 60K tokens.
double TokensPerSecond(v1::PromptPath path, int tokens) {
  if (path == v1::PROMPT_PATH_SHARED) return tokens < 10000 ? 1010 : 1324;
  if (path == v1::PROMPT_PATH_OWN) return tokens < 10000 ? 593 : 1500;
  return tokens < 10000 ? 557 : 1663;
}

class PathsTest : public ::testing::Test {
 protected:
  RequestSummary Run(int tokens) {
    scheduler_.Add(next_id_++, Request(tokens, 1), [](const TokenUpdate&) {});
    while (const std::optional<internal::Step> step = scheduler_.NextStep()) {
      internal::StepReport report = ranks_.Run(*step);
      report.set_seconds(step->chunks(0).rows() / TokensPerSecond(step->path(), tokens));
      report.mutable_traffic()->set_hot_bytes(1);
      EXPECT_OK(scheduler_.Report(report));
    }
    return last_;
  }

  RequestId next_id_ = 0;
  RequestSummary last_;
  FakeRanks ranks_{kLong};
  // The predictions know nothing of the crossover.
  Scheduler scheduler_{
      kLong,
      {Option(v1::PROMPT_PATH_OWN, 2048, 1750), Option(v1::PROMPT_PATH_BORROWED, 8192, 1700),
       Option(v1::PROMPT_PATH_SHARED, 8192, 1650)},
      [this](const RequestSummary& summary) { last_ = summary; }};
};

TEST_F(PathsTest, TheChoiceFollowsACrossoverInTheReportedTimes) {
  EXPECT_EQ(Run(2000).tiers.path, v1::PROMPT_PATH_OWN);
  for (int round = 0; round < 4; ++round) Run(2000), Run(60000);
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(Run(2000).tiers.path, v1::PROMPT_PATH_SHARED);
    EXPECT_EQ(Run(60000).tiers.path, v1::PROMPT_PATH_BORROWED);
  }
}

TEST(PathChooserTest, LearnsWhichChunkIsFasterAndKeepsToALimit) {
  PathChooser chooser(
      {Option(v1::PROMPT_PATH_BORROWED, 8192, 1010), Option(v1::PROMPT_PATH_BORROWED, 2048, 1000)});
  EXPECT_EQ(chooser.Choose(8192).chunk_rows, 8192);
  EXPECT_EQ(chooser.Choose(8192, 4000).chunk_rows, 2048);
  for (int i = 0; i < 3; ++i) {
    const PathChooser::Choice choice = chooser.Choose(8192);
    chooser.Learn(choice, choice.chunk_rows == 8192 ? 16 : 9);
  }
  EXPECT_EQ(chooser.Choose(8192).chunk_rows, 2048);
}

TEST(PathChooserTest, BesideDecodingAChunkGrowsWhileStreamingHidesItsRows) {
  const auto rows_if_streaming_takes = [](double seconds) {
    std::vector<v1::PromptOption> options;
    for (const int rows : {16384, 8192, 4096, 2048}) {
      v1::PromptOption& option = options.emplace_back(Option(v1::PROMPT_PATH_BORROWED, rows, 4096));
      for (int power = 0; double& time : *option.mutable_seconds()) {
        time = std::max(time, seconds * std::ceil(std::ldexp(1, power++) / rows));
      }
    }
    return PathChooser(options).Choose(8192, 2048, 1).chunk_rows;
  };
  EXPECT_EQ(rows_if_streaming_takes(2), 8192);
  EXPECT_EQ(rows_if_streaming_takes(1), 4096);
  EXPECT_LE(rows_if_streaming_takes(0.1), 2048 * 3 / 2);
}

TEST_F(PathsTest, AVeryShortPromptIsSaidToTakeTheCpuPath) {
  EXPECT_EQ(Run(3).tiers.path, v1::PROMPT_PATH_CPU);
}

TEST_F(PathsTest, APromptIsCutEvenlyAndSummedUp) {
  const RequestSummary summary = Run(4500);
  EXPECT_EQ(summary.tiers.chunk_rows, 1500);
  EXPECT_EQ(summary.prompt_tokens, 4500);
  EXPECT_EQ(summary.generated_tokens, 1);
  EXPECT_EQ(summary.tiers.traffic.hot_bytes(), 3);
}

}  // namespace
}  // namespace yoke::testing

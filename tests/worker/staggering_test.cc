// When windows are staggered. reference_test.cc checks their results.
#include "worker/staggering.h"

#include <random>

#include "coordinator/plan/splits.h"
#include "tests/common/models/test_plan.h"
#include "tests/common/models/variants.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/ranks.h"
#include "tests/worker/tiered_plan.h"
#include "worker/tiers/stagger_chooser.h"

namespace yoke::testing {
namespace {

class StaggeringTest : public ::testing::Test {
 protected:
  // The bytes of experts that prompts of these lengths read.
  std::vector<int64_t> BytesOf(const std::vector<int>& chunks) const {
    v1::Plan plan = DividedPlan(model_, {1});
    AddTiers(model_, {.slots = 8, .path = v1::PROMPT_PATH_CPU}, plan);
    const auto runner =
        StartRank(model_, plan, 0, OneCpuThread().value(), nullptr, nullptr).value();
    Script script(plan);
    std::vector<int64_t> bytes;
    for (const int rows : chunks) {
      script.Step().Admit(0, std::vector(rows, 7)).Chunk(0, rows, 1);
      EXPECT_OK(runner->Submit(script.steps().back()));
      const v1::ExpertTraffic traffic = runner->NextReport().value().traffic();
      bytes.push_back(traffic.vram_bytes() + traffic.hot_bytes());
    }
    return bytes;
  }

  const ModelSpec model_ = OpenModel(ReferencePath("qwen3moe")).value();
};

// A repeated token routes alike in each row.
TEST_F(StaggeringTest, AnExpertThatBothHalvesReadCountsOnce) {
  const int64_t once = BytesOf({1})[0];
  ASSERT_GT(once, 0);
  EXPECT_THAT(BytesOf({2, 2, 4, 4, 8, 8}), ::testing::Each(once));
}

TEST_F(StaggeringTest, NeedsLayersThatOneRankHoldsAlone) {
  for (const std::string split : {"tensor", "layer", "expert"}) {
    v1::Plan plan = DividedPlan(model_, {1, 1});
    ASSERT_OK(SplitModel(model_, split, {1, 1}, plan));
    for (const int rank : {0, 1}) {
      EXPECT_EQ(Staggering::For(FlowOf(plan), rank).has_value(), split == "layer") << split;
    }
  }
}

// The part of a thousand windows that is staggered, if that multiplies their time by `factor`.
// Their misses vary far more than that.
double StaggeredPart(StaggerChooser& chooser, double factor) {
  std::mt19937 random(1);
  int staggered = 0;
  for (int i = 0; i < 1000; ++i) {
    const bool is_staggered = chooser.Choose(4);
    const auto bytes = std::uniform_int_distribution<int64_t>(0, 2'000'000'000)(random);
    const double seconds =
        (0.01 + 1e-11 * static_cast<double>(bytes)) * std::normal_distribution(1.0, 0.03)(random);
    chooser.Note({4, is_staggered, is_staggered ? factor * seconds : seconds, bytes});
    staggered += is_staggered ? 1 : 0;
  }
  return staggered / 1000.0;
}

TEST(StaggerChooserTest, KeepsToTheFasterWayAndNoticesAChange) {
  StaggerChooser wins(1e11);
  EXPECT_GT(StaggeredPart(wins, 0.9), 0.97);
  EXPECT_LT(StaggeredPart(wins, 1.1), 0.3);
  StaggerChooser loses(1e11);
  EXPECT_LT(StaggeredPart(loses, 1.1), 0.03);
  EXPECT_GT(StaggeredPart(loses, 0.9), 0.7);
}

}  // namespace
}  // namespace yoke::testing

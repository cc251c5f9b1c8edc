// When verify batches overlap their halves. reference_test.cc checks their results.
#include "worker/dual_batch_overlap.h"

#include <random>

#include "coordinator/plan/splits.h"
#include "tests/common/models/test_plan.h"
#include "tests/common/models/variants.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/ranks.h"
#include "tests/worker/tiered_plan.h"
#include "worker/offload/overlap_tuner.h"

namespace yoke::testing {
namespace {

class DualBatchOverlapTest : public ::testing::Test {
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
TEST_F(DualBatchOverlapTest, AnExpertThatBothHalvesReadCountsOnce) {
  const int64_t once = BytesOf({1})[0];
  ASSERT_GT(once, 0);
  EXPECT_THAT(BytesOf({2, 2, 4, 4, 8, 8}), ::testing::Each(once));
}

TEST_F(DualBatchOverlapTest, NeedsLayersThatOneRankHoldsAlone) {
  for (const std::string split : {"tensor", "layer", "expert"}) {
    v1::Plan plan = DividedPlan(model_, {1, 1});
    ASSERT_OK(SplitModel(model_, split, {1, 1}, plan));
    for (const int rank : {0, 1}) {
      EXPECT_EQ(DualBatchOverlap::For(FlowOf(plan), rank).has_value(), split == "layer") << split;
    }
  }
}

// The part of a thousand batches that is overlapped, if that multiplies their time by `factor`.
// Their misses vary far more than that.
double OverlappedPart(OverlapTuner& tuner, double factor) {
  std::mt19937 random(1);
  int overlapped = 0;
  for (int i = 0; i < 1000; ++i) {
    const bool is_overlapped = tuner.Choose(4);
    const auto bytes = std::uniform_int_distribution<int64_t>(0, 2'000'000'000)(random);
    const double seconds =
        (0.01 + 1e-11 * static_cast<double>(bytes)) * std::normal_distribution(1.0, 0.03)(random);
    tuner.Note({4, is_overlapped, is_overlapped ? factor * seconds : seconds, bytes});
    overlapped += is_overlapped ? 1 : 0;
  }
  return overlapped / 1000.0;
}

TEST(OverlapTunerTest, KeepsToTheFasterWayAndNoticesAChange) {
  OverlapTuner wins(1e11);
  EXPECT_GT(OverlappedPart(wins, 0.9), 0.97);
  EXPECT_LT(OverlappedPart(wins, 1.1), 0.3);
  OverlapTuner loses(1e11);
  EXPECT_LT(OverlappedPart(loses, 1.1), 0.03);
  EXPECT_GT(OverlappedPart(loses, 0.9), 0.7);
}

}  // namespace
}  // namespace yoke::testing

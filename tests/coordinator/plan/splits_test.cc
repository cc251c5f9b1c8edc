#include "coordinator/plan/splits.h"

#include <random>

#include "common/model/flow.h"
#include "common/model/rank_layout.h"
#include "common/model/sharding.h"
#include "tests/coordinator/plan/examples.h"
#include "tests/support/status_matchers.h"

namespace yoke::testing {
namespace {

using Kind = Exchange::Kind;
using ::testing::ElementsAre;

absl::StatusOr<v1::Plan> Split(const ModelSpec& model, std::string_view split,
                               const std::vector<double>& weights) {
  v1::Plan plan;
  plan.set_context(64);
  plan.set_parallel(1);
  plan.set_step_rows(64);
  for (size_t rank = 0; rank < weights.size(); ++rank) plan.add_ranks();
  RETURN_IF_ERROR(SplitModel(model, split, weights, plan));
  return plan;
}

std::vector<Exchange> ExchangesOf(const Flow& flow) {
  std::vector<Exchange> exchanges;
  for (const Block& block : flow.blocks) {
    if (block.after.kind != Kind::kNone) exchanges.push_back(block.after);
  }
  return exchanges;
}

std::vector<int> LayerCounts(const v1::Plan& plan) {
  std::vector<int> counts(plan.ranks_size());
  const Flow flow = FlowOf(plan);
  for (size_t i = 1; i < flow.blocks.size(); i += 2) ++counts[flow.blocks[i].owners.front()];
  return counts;
}

TEST(SplitsTest, TensorAllReducesTwiceALayer) {
  const Flow flow = FlowOf(Split(ModelOf({}), "tensor", {1, 1, 1}).value());
  EXPECT_EQ(ExchangesOf(flow), std::vector(1 + 2 * 48, Exchange{Kind::kAllReduce}));
  EXPECT_EQ(flow.tokens, Exchange{Kind::kBroadcast});
  EXPECT_EQ(flow.stages, 1);
}

TEST(SplitsTest, LayerSendsOnceAStageAndTheTokensBack) {
  const Flow flow = FlowOf(Split(ModelOf({}), "layer", {1, 1, 1}).value());
  EXPECT_THAT(ExchangesOf(flow),
              ElementsAre(Exchange{Kind::kSend, 0, 1}, Exchange{Kind::kSend, 1, 2}));
  EXPECT_EQ(flow.tokens, (Exchange{Kind::kSend, 2, 0}));
  EXPECT_EQ(flow.stages, 3);
}

TEST(SplitsTest, ExpertSendsRowsOutAndSumsBack) {
  const Flow flow = FlowOf(Split(ModelOf({.layers = 2}), "expert", {1, 1, 1}).value());
  const Exchange out{Kind::kBroadcast};
  const Exchange back{Kind::kReduce};
  EXPECT_THAT(ExchangesOf(flow), ElementsAre(out, back, out, back));
  EXPECT_EQ(flow.tokens, Exchange());
  EXPECT_EQ(flow.stages, 1);
}

TEST(SplitsTest, SendsToAndFroAreNoPipeline) {
  const Flow flow = FlowOf(Split(ModelOf({.layers = 1}), "expert", {1e-6, 1}).value());
  EXPECT_THAT(ExchangesOf(flow),
              ElementsAre(Exchange{Kind::kSend, 0, 1}, Exchange{Kind::kSend, 1, 0}));
  EXPECT_EQ(flow.stages, 1);
}

TEST(SplitsTest, LayersFollowTheWeightsButNoStageIsEmpty) {
  const ModelSpec model = ModelOf({});
  EXPECT_THAT(LayerCounts(*Split(model, "layer", {24, 8, 16})), ElementsAre(24, 8, 16));
  EXPECT_THAT(LayerCounts(*Split(model, "layer", {1, 1, 1, 1, 1})), ElementsAre(10, 9, 10, 9, 10));
  EXPECT_THAT(LayerCounts(*Split(model, "layer", {1, 1e6, 1, 1})), ElementsAre(1, 45, 1, 1));
}

TEST(SplitsTest, AStageHoldsOnlyItsLayersAndTheirKv) {
  const ModelSpec model = ModelOf({});
  const v1::Plan one = Split(model, "layer", {1}).value();
  const v1::Plan four = Split(model, "layer", {1, 1, 1, 1}).value();
  const RankLayout whole = LayOutRank(model, one, 0).value();
  const RankLayout middle = LayOutRank(model, four, 1).value();
  EXPECT_EQ(4 * middle.page_bytes, whole.page_bytes);
  EXPECT_LT(4 * middle.weights.bytes, whole.weights.bytes);
}

TEST(SplitsTest, AnImpossibleSplitIsRefusedWithTheNumbers) {
  EXPECT_THAT(Split(ModelOf({.layers = 2}), "layer", {1, 1, 1}),
              FailsWith("each of the 3 ranks, but the model has 2 layers"));
  EXPECT_THAT(Split(ModelOf({.experts = 0}), "expert", {1, 1}),
              FailsWith("each of the 2 ranks, but the model has 0 experts"));
  EXPECT_THAT(Split(ModelOf({}), "row", {1}), FailsWith("--split is \"row\""));
}

TEST(SplitsTest, EveryWeightHasOneOwnerUnderAnyWeights) {
  const ModelSpec model = ModelOf({.layers = 9, .experts = 11});
  for (unsigned seed = 0; seed < 64; ++seed) {
    std::mt19937 random(seed);
    std::vector<double> weights(1 + seed % 8);
    for (double& weight : weights) weight = std::lognormal_distribution(0.0, 2.0)(random);
    v1::Plan plan = Split(model, "layer", weights).value();
    EXPECT_EQ(FlowOf(plan).stages, plan.ranks_size());
    for (const std::string_view split : kSplits) {
      SCOPED_TRACE(::testing::Message() << split << ", seed " << seed);
      ASSERT_OK(SplitModel(model, split, weights, plan));
      EXPECT_OK(CheckCoverage(model, plan));
      for (int rank = 0; rank < plan.ranks_size(); ++rank)
        EXPECT_OK(LayOutRank(model, plan, rank).status());
    }
  }
}

}  // namespace
}  // namespace yoke::testing

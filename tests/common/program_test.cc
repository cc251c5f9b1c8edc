// What the programs of the reference models hold. tests/worker checks what they compute.
#include <algorithm>

#include "common/model/rank_layout.h"
#include "common/program/cost.h"
#include "tests/common/models/test_model.h"
#include "tests/common/models/test_plan.h"
#include "tests/support/status_matchers.h"

namespace yoke::testing {
namespace {

using ::testing::ElementsAre;

RankLayout LayoutOf(const ModelSpec& model, const std::vector<int>& weights, int rank = 0) {
  return LayOutRank(model, DividedPlan(model, weights), rank).value();
}

std::vector<std::string> NamesOf(std::span<const Op> ops) {
  std::vector<std::string> names;
  for (const Op& op : ops) names.push_back(std::visit([](auto& each) { return each.kName; }, op));
  return names;
}

TEST(ProgramTest, TensorParallelismEndsEachBlockWithAnAllReduce) {
  const ModelSpec model = OpenModel(ReferencePath("qwen3moe")).value();
  for (const int rank : {0, 1}) {
    const Program program = LayoutOf(model, {1, 1}, rank).forward;
    ASSERT_EQ(program.segments.size(), 5);
    EXPECT_THAT(NamesOf(program.OpsOf(1, 3)),
                ElementsAre("norm + GEMM", "attention", "GEMM", "collective", "route", "experts",
                            "collective"));
    EXPECT_TRUE(std::get<op::Attention>(program.OpsOf(1)[1]).IsFused());
    EXPECT_FALSE(std::get<op::Gemm>(program.OpsOf(1)[2]).out.keep);
    EXPECT_EQ(std::get<op::Collective>(program.OpsOf(1)[3]).residual.buffer, op::Buffer::kResidual);
    EXPECT_EQ(std::get<op::Collective>(program.ops.back()).exchange.kind,
              Exchange::Kind::kAllReduce);
  }
}

// The experts are too narrow to cut, so the second rank has them all.
TEST(ProgramTest, APostNormFollowsOneAllReduceOfBothBranches) {
  const ModelSpec model = OpenModel(ReferencePath("gemma4")).value();
  EXPECT_THAT(NamesOf(LayoutOf(model, {1, 1}, 0).forward.OpsOf(2)),
              ElementsAre("clear", "gate + up GEMM", "GEMM", "collective", "RMS norm", "RMS norm",
                          "RMS norm"));
  EXPECT_THAT(NamesOf(LayoutOf(model, {1, 1}, 1).forward.OpsOf(2)),
              ElementsAre("route", "experts", "gate + up GEMM", "GEMM", "collective", "RMS norm",
                          "RMS norm", "RMS norm"));
}

TEST(ProgramTest, OneRankSamples) {
  const ModelSpec model = OpenModel(ReferencePath("llama")).value();
  EXPECT_THAT(NamesOf(LayoutOf(model, {1, 1}, 0).head.ops),
              ElementsAre("norm + GEMM", "gather logits", "sample", "append tokens"));
  EXPECT_THAT(NamesOf(LayoutOf(model, {1, 1}, 1).head.ops),
              ElementsAre("norm + GEMM", "gather logits", "append tokens"));
}

TEST(ProgramTest, ARankWithNoShardOnlyJoinsTheCollectives) {
  const RankLayout idle = LayoutOf(OpenModel(ReferencePath("deepseek4")).value(), {0, 1, 1});
  EXPECT_THAT(NamesOf(idle.forward.ops), ::testing::Each("collective"));
  EXPECT_EQ(idle.weights.bytes + idle.page_bytes + idle.state_bytes, 0);
}

TEST(ProgramTest, ATiedEmbeddingIsStoredOnce) {
  const RankLayout layout = LayoutOf(OpenModel(ReferencePath("llama")).value(), {1});
  EXPECT_EQ(std::get<op::Embed>(layout.forward.ops[0]).table.offset_bytes,
            std::get<op::NormGemm>(layout.head.ops[0]).matrices[0].offset_bytes);
}

// A bias does not say which score it is added to.
TEST(ProgramTest, ShapesAndRoutersBelongToTheLayer) {
  const Program program = LayoutOf(OpenModel(ReferencePath("glm4moe")).value(), {1}).forward;
  EXPECT_THAT(NamesOf(program.OpsOf(2)), ElementsAre("gate + up GEMM", "GEMM"));
  EXPECT_THAT(NamesOf(program.OpsOf(4)),
              ElementsAre("RMS norm", "route", "experts", "gate + up GEMM", "GEMM"));
  const auto& route = std::get<op::Route>(program.OpsOf(4)[1]);
  EXPECT_EQ(route.rule.score, RouterScore::kSigmoid);
  EXPECT_FALSE(route.selection_bias.empty());
}

TEST(ProgramTest, DecodingADenseModelReadsEachMatrixOnce) {
  const ModelSpec model = OpenModel(ReferencePath("qwen35")).value();
  const RankLayout layout = LayoutOf(model, {1});
  double read = 0;
  for (const Op& op : layout.forward.ops) {
    ForEachKernel(op, {}, [&](KernelCost cost) {
      read += cost.kind == KernelCost::Kind::kGemm ? cost.bytes : 0;
    });
  }
  double stored = 0;
  for (const auto& [name, tensor] : model.files->tensors) {
    if (name.starts_with("blk.") && tensor.shape.size() == 2 && !name.ends_with("conv1d.weight")) {
      stored += static_cast<double>(tensor.bytes.size());
    }
  }
  EXPECT_EQ(read, stored);
}

TEST(ProgramTest, ASlidingWindowTakesNoPagesAndOnlyItsLengthOfState) {
  const Program program = LayoutOf(OpenModel(ReferencePath("gpt-oss")).value(), {1}).forward;
  std::vector<int> lengths;
  for (const Op& op : program.ops) {
    const auto* attention = std::get_if<op::Attention>(&op);
    if (attention == nullptr) continue;
    lengths.push_back(attention->sliding_window.length);
    EXPECT_EQ(attention->cache.empty(), lengths.back() > 0);
  }
  EXPECT_THAT(lengths, ElementsAre(16, 0, 16, 0));

  // In 8 bits a head has 64 codes and two scales, padded for 16-byte loads.
  for (const auto& [type, head_bytes] : {std::pair{KvType::kF16, 128}, {KvType::kInt8, 80}}) {
    ProgramBuilder builder(type);
    builder.SlidingWindow("keys and values", 16, 64, 128);
    EXPECT_EQ(builder.page_bytes(), 0);
    EXPECT_EQ(builder.state_bytes(), 128 * 16 * head_bytes);
  }
}

TEST(ProgramTest, AScopeFreesItsRowsAndANameKeepsItsPlace) {
  ProgramBuilder builder(KvType::kF16);
  builder.BeginSegment("first", 0);
  builder.Rows(6);
  builder.Scoped([&] { EXPECT_EQ(builder.Rows(100).offset, 8); });
  EXPECT_EQ(builder.Rows(4).offset, 8);
  const int64_t place = builder.State("a", 1000).offset_bytes;
  EXPECT_EQ(builder.Finish().working_width, 108);
  builder.BeginSegment("second", 1);
  EXPECT_NE(builder.State("a", 1000).offset_bytes, place);
  builder.BeginSegment("first again", 0);
  EXPECT_EQ(builder.State("a", 1000).offset_bytes, place);
  EXPECT_EQ(builder.state_bytes(), 2 * 4096);
}

}  // namespace
}  // namespace yoke::testing

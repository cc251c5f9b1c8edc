// Plans whose experts lie in tiers.
#include <algorithm>

#include "common/base/arithmetic.h"
#include "coordinator/plan/describe.h"
#include "coordinator/plan/planner.h"
#include "coordinator/scheduler/path_chooser.h"
#include "tests/coordinator/plan/examples.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using testing::Affinities;
using ::testing::Contains;
using testing::FailsWith;
using ::testing::HasSubstr;
using testing::Large;
using testing::WithGpus;

constexpr int64_t kExpertBytes = int64_t{48} * 128 * 3 * 768 * 1152;

// A card of 8,000 MiB on node 0, beside node 2.
v1::Topology TwoSockets(int64_t own_mib, int64_t other_mib) {
  v1::Topology topology = testing::Machine({8, 8});
  topology.mutable_nodes(0)->set_free_bytes(own_mib * kMib);
  topology.mutable_nodes(1)->set_free_bytes(other_mib * kMib);
  testing::AddGpu(topology, 8000);
  return topology;
}

TEST(OffloadingTest, TheCacheTakesWhatIsLeftAndRamHasACopyOfAll) {
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan,
                       MakePlan(WithGpus({24000}), Large(), {.context = 9000, .vram_mib = 8192}));
  const v1::RankPlan& rank = plan.ranks(0);
  EXPECT_NEAR(static_cast<double>(rank.memory().total_bytes()) / kMib, 8190, 2);
  EXPECT_GT(rank.tiers().cache().bytes(), 5400 * kMib);
  EXPECT_EQ(rank.tiers().hot_bytes(), kExpertBytes);
  EXPECT_EQ(rank.tiers().cache().resident_bytes() + rank.tiers().file_bytes(), 0);
  EXPECT_EQ(plan.step_rows(), 16384);
}

TEST(OffloadingTest, VramAndShortRamAddUpBeforeTheFileIsRead) {
  const auto plan = [](int64_t ram_mib) {
    return MakePlan(WithGpus({8448}), Large(), {.context = 9000, .ram_mib = ram_mib}).value();
  };
  const v1::ExpertTiers enough = plan(13000).ranks(0).tiers();
  EXPECT_EQ(enough.file_bytes(), 0);
  EXPECT_NEAR(enough.hot_bytes() + enough.cache().resident_bytes(), kExpertBytes, 6 * kMib);
  const v1::Plan tight = plan(6000);
  EXPECT_GT(tight.ranks(0).tiers().file_bytes(), 5000 * kMib);
  EXPECT_THAT(tight.notes(), Contains(HasSubstr("read from the file")));
}

TEST(OffloadingTest, ACrampedContextGivesWayToACache) {
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(WithGpus({17700}), Large(), {}));
  EXPECT_TRUE(plan.ranks(0).has_tiers());
  EXPECT_GE(plan.context(), 8192);
}

TEST(OffloadingTest, RanksHoldDisjointBytesUnderEverySplit) {
  for (const char* split : {"tensor", "layer", "expert"}) {
    ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(WithGpus({4000, 4000, 4000}), Large(),
                                                       {.ranks = 3, .split = split}));
    int64_t hot_bytes = 0;
    for (const v1::RankPlan& rank : plan.ranks()) hot_bytes += rank.tiers().hot_bytes();
    EXPECT_EQ(hot_bytes, kExpertBytes) << split;
    EXPECT_EQ(std::ranges::count(plan.prompt_options(), v1::PROMPT_PATH_SHARED,
                                 &v1::PromptOption::path) > 0,
              plan.split() == "layer");
  }
}

TEST(OffloadingTest, ShortPromptsUseTheCpuAndLongOnesLargeChunks) {
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(WithGpus({12000}), Large(), {}));
  const PathChooser chooser({plan.prompt_options().begin(), plan.prompt_options().end()});
  EXPECT_EQ(chooser.Choose(32).path, v1::PROMPT_PATH_CPU);
  EXPECT_EQ(chooser.Choose(20000).path, v1::PROMPT_PATH_BORROWED);
  EXPECT_GT(chooser.Choose(20000).chunk_rows, plan.own_rows());
}

TEST(OffloadingTest, AForcedOrExactPathIsTheOnlyOne) {
  const auto plan = [](const PlanOptions& options) {
    return MakePlan(WithGpus({6000, 6000}), Large(), options);
  };
  EXPECT_EQ(plan({.prompt_path = "shared"})->split(), "layer");
  EXPECT_EQ(plan({.prompt_path = "own"})->prompt_options_size(), 1);
  EXPECT_EQ(plan({.exact = true})->prompt_options_size(), 1);
  EXPECT_EQ(plan({.exact = true})->parallel(), 1);
  EXPECT_THAT(plan({.split = "tensor", .prompt_path = "shared"}),
              FailsWith("needs the layer split"));
  EXPECT_THAT(plan({.prompt_path = "cpu", .exact = true}), FailsWith("cannot be cpu"));
}

TEST(ColdNodeTest, TakesTheTailAndTheIdleConversationsAsFarAsItHasRoom) {
  const auto plan = [](int64_t other_mib, const PlanOptions& options) {
    return MakePlan(TwoSockets(6000, other_mib), Large(), options).value();
  };
  const v1::Plan off = plan(30000, {});
  EXPECT_FALSE(off.ranks(0).has_cold_node());
  EXPECT_EQ(off.parked_pages(), 0);
  const v1::Plan ample = plan(30000, {.auto_cold_node = true});
  EXPECT_EQ(ample.ranks(0).cold_node(), 2);
  EXPECT_EQ(ample.ranks(0).tiers().hot_bytes(), off.ranks(0).tiers().hot_bytes());
  EXPECT_EQ(ample.ranks(0).tiers().file_bytes(), 0);
  EXPECT_GT(ample.parked_pages(), 0);
  const v1::ExpertTiers full = plan(2000, {.cold_node = 2}).ranks(0).tiers();
  EXPECT_NEAR(full.cold_bytes(), 1750 * kMib, kMib);
  EXPECT_NEAR(full.cold_bytes() + full.file_bytes(), off.ranks(0).tiers().file_bytes(), 6 * kMib);
}

TEST(ColdNodeTest, ChangesNoShareAndNoChunk) {
  const auto arithmetic = [](const absl::StatusOr<v1::Plan>& plan) {
    std::string text = plan->split() + std::to_string(plan->context());
    for (const v1::RankPlan& rank : plan->ranks()) {
      for (const v1::LayerShare& layer : rank.layers()) text += layer.ShortDebugString();
    }
    return text;
  };
  v1::Topology topology = testing::Machine({8, 4, 8});
  topology.mutable_nodes(0)->set_free_bytes(6000 * kMib);
  EXPECT_EQ(arithmetic(MakePlan(topology, Large(), {.ranks = 2, .cold_node = 2})),
            arithmetic(MakePlan(topology, Large(), {.ranks = 2})));
  for (const int ram_mib : {2000, 12000, 40000}) {
    EXPECT_EQ(MakePlan(WithGpus({3000}), Large(), {.ram_mib = ram_mib, .exact = true})->step_rows(),
              2048);
  }
}

TEST(ColdNodeTest, AutoLeavesANodeAloneThatWouldShrinkTheConversationCache) {
  const v1::Topology topology = TwoSockets(60000, 1024);
  for (const std::optional<int64_t> mib : {std::optional<int64_t>(4096), {}}) {
    PlanOptions options{.conversation_cache_mib = mib};
    ASSERT_OK_AND_ASSIGN(const v1::Plan off, MakePlan(topology, Large(), options));
    options.auto_cold_node = true;
    ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(topology, Large(), options));
    EXPECT_EQ(plan.parked_pages(), off.parked_pages());
    EXPECT_FALSE(plan.ranks(0).has_cold_node());
    EXPECT_THAT(plan.notes(), Contains(HasSubstr("--cold-node auto does nothing, since the")));
  }
  EXPECT_THAT(MakePlan(topology, Large(), {.conversation_cache_mib = 4096, .cold_node = 2}),
              FailsWith("does not fit in the RAM of NUMA node 2"));
}

TEST(ColdNodeTest, HasNoSayInTheDevices) {
  v1::Topology topology = testing::Machine({8, 8, 0});
  topology.mutable_nodes(0)->set_free_bytes(3000 * kMib);
  topology.mutable_nodes(1)->set_free_bytes(6000 * kMib);
  EXPECT_EQ(Affinities(topology, {.auto_ranks = true, .cold_node = 4}),
            Affinities(topology, {.auto_ranks = true}));
  testing::AddGpu(topology, 9000, 0);
  testing::AddGpu(topology, 7000, 2);
  const std::vector<std::string> off = Affinities(topology, {.ranks = 1});
  EXPECT_EQ(Affinities(topology, {.ranks = 1, .cold_node = 4}), off);
  EXPECT_EQ(Affinities(topology, {.ranks = 1, .auto_cold_node = true}), off);
}

TEST(ColdNodeTest, GpusThatAllLieOnItArePassedOverWithThatReason) {
  v1::Topology topology = TwoSockets(60000, 60000);
  testing::AddGpu(topology, 24000, 2);
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan,
                       MakePlan(topology, Large(), {.ranks = 1, .cold_node = 2}));
  EXPECT_EQ(plan.ranks(0).gpu(), 0);
  EXPECT_THAT(plan.subsets(1).reason(), HasSubstr("lies wholly on the cold node"));
}

TEST(ColdNodeTest, IsTakenWhenOnlyItHasRoomForTheConversationCache) {
  const PlanOptions options{.conversation_cache_mib = 20000, .auto_cold_node = true};
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(TwoSockets(6000, 60000), Large(), options));
  EXPECT_EQ(plan.ranks(0).cold_node(), 2);
}

TEST(OffloadingTest, AGenerousRamLimitLeavesANodeItsReserve) {
  EXPECT_LT(
      MakePlan(TwoSockets(8000, 60000), Large(), {.ram_mib = 50000})->ranks(0).tiers().hot_bytes(),
      7000 * kMib);
}

TEST(ColdNodeTest, AnImpossibleOneIsAnErrorAndAutoSaysWhy) {
  v1::Topology topology = TwoSockets(6000, 0);
  const auto plan = [&](const PlanOptions& options) {
    return MakePlan(topology, Large(), options);
  };
  EXPECT_THAT(plan({.cold_node = 1}), FailsWith("the NUMA nodes are: 0, 2"));
  EXPECT_THAT(plan({.cold_node = 0}), FailsWith("every rank runs on that node"));
  EXPECT_THAT(plan({.cold_node = 2}), FailsWith("has no memory"));
  EXPECT_THAT(plan({.auto_cold_node = true})->notes(),
              Contains(HasSubstr("node 2 has only 0 MiB")));
  topology.mutable_nodes(1)->set_memory_forbidden(true);
  topology.set_memory_policy("interleave:0");
  topology.set_numa_balancing(true);
  EXPECT_THAT(plan({.cold_node = 2}), FailsWith("AllowedMemoryNodes="));
  EXPECT_THAT(DrawPlan(*plan({}), topology),
              ::testing::AllOf(HasSubstr("policy, interleave:0"),
                               HasSubstr("memory of NUMA node 2"), HasSubstr("numa_balancing=0")));
  EXPECT_THAT(MakePlan(WithGpus({8000}), Large(), {.auto_cold_node = true})->notes(),
              Contains(HasSubstr("one NUMA node")));
}

}  // namespace
}  // namespace yoke

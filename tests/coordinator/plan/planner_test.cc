#include "coordinator/plan/planner.h"

#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"
#include "tests/coordinator/plan/examples.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using testing::AddGpu;
using testing::Affinities;
using ::testing::AllOf;
using ::testing::ElementsAre;
using testing::FailsWith;
using testing::Large;
using testing::Machine;
using testing::ModelOf;
using testing::WithGpus;

int Size(const v1::Range& range) { return range.end() - range.begin(); }

int64_t Bytes(const v1::RankPlan& rank) { return rank.memory().total_bytes(); }

// The number that a refusal suggests for `option`.
int Suggested(const absl::StatusOr<v1::Plan>& refusal, const std::string& option) {
  const std::string message(refusal.status().message());
  const size_t at = message.find(option, message.find("It would fit with"));
  EXPECT_NE(at, std::string::npos) << message;
  return at == std::string::npos ? 0 : std::stoi(message.substr(at + option.size()));
}

TEST(PlacementTest, CpuRanksDivideTheCores) {
  EXPECT_THAT(Affinities(Machine({8}), {.ranks = 2}), ElementsAre("-1/0/0-3", "-1/0/4-7"));
  EXPECT_THAT(Affinities(Machine({8})), ElementsAre("-1/0/0-7"));
  EXPECT_THAT(Affinities(Machine({4, 0, 4}), {.ranks = 2}), ElementsAre("-1/0/0-3", "-1/4/4-7"));
  EXPECT_THAT(Affinities(Machine({4, 4})), ElementsAre("-1/-1/0-7"));
  EXPECT_THAT(Affinities(Machine({2}), {.ranks = 3}), ElementsAre("-1/0/0", "-1/0/0", "-1/0/1"));
  v1::Topology rationed = Machine({32});
  rationed.set_cpu_quota(4);
  EXPECT_THAT(Affinities(rationed, {.ranks = 2}), ElementsAre("-1/0/0-1", "-1/0/16-17"));
}

TEST(PlacementTest, GpuRanksRunNearTheirCards) {
  v1::Topology topology = Machine({4, 4, 0, 1});
  for (const int node : {2, 0, -1, 4, 6}) AddGpu(topology, 40000, node);
  // Each of the five cards has its own cores, whether or not it is used.
  const auto instance = [&](const char* devices) {
    return Affinities(topology, {.devices = devices, .shares_machine = true});
  };
  EXPECT_THAT(instance("0,1"), ElementsAre("0/2/4-5", "1/0/0-1"));
  EXPECT_THAT(instance("2,3"), ElementsAre("2/0/2-3", "3/2/6-7"));
  EXPECT_THAT(instance("4, GPU-4a"), ElementsAre("4/6/8", "4/0/2-3"));
  topology.mutable_nodes(1)->set_free_bytes(0);
  EXPECT_THAT(instance("0"), ElementsAre("0/-1/4-5"));
}

TEST(PlacementTest, ALoneInstanceUsesAllCoresOfItsNodes) {
  v1::Topology topology = Machine({8, 8});
  for (const int node : {0, 0, 0, 0, 2}) AddGpu(topology, 40000, node);
  EXPECT_THAT(Affinities(topology, {.devices = "1"}), ElementsAre("1/0/0-7"));
  EXPECT_THAT(Affinities(topology, {.devices = "1,2"}), ElementsAre("1/0/0-3", "2/0/4-7"));
  EXPECT_THAT(Affinities(topology, {.devices = "1,4"}), ElementsAre("1/0/0-7", "4/2/8-15"));
  topology.mutable_gpus(0)->set_claimed(true);
  EXPECT_THAT(Affinities(topology, {.devices = "1,2"}), ElementsAre("1/0/2-3", "2/0/4-5"));
}

TEST(PlacementTest, GpuRanksKeepWithinACpuQuota) {
  v1::Topology topology = Machine({64});
  topology.set_cpu_quota(8);
  AddGpu(topology, 40000);
  EXPECT_THAT(Affinities(topology), ElementsAre("0/0/0-7"));
  for (int gpu = 1; gpu < 4; ++gpu) AddGpu(topology, 40000);
  // The quota is this instance's own, so idle cards get no part of it.
  EXPECT_THAT(Affinities(topology, {.devices = "0,2"}), ElementsAre("0/0/0-3", "2/0/32-35"));
  topology.set_cpu_quota(1);
  EXPECT_THAT(Affinities(topology, {.devices = "0,2"}), ElementsAre("0/0/0", "2/0/32"));
}

TEST(SizingTest, LeavesTheVramThatTheLinkTestTook) {
  constexpr int64_t kFreeMib = 12000;
  const v1::Topology topology = WithGpus({kFreeMib, kFreeMib});
  const auto planned_mib = [&](const std::vector<int>& gpus, int64_t taken_mib) {
    v1::Rates rates;
    v1::ExchangeRates& test = *rates.add_exchanges();
    test.mutable_gpus()->Add(gpus.begin(), gpus.end());
    (*test.mutable_free_vram_bytes())[0] = (kFreeMib - taken_mib) * kMib;
    const v1::MemoryBudget budget =
        MakePlan(topology, Large(), {.devices = "0,1", .split = "tensor"}, rates)
            .value()
            .ranks(0)
            .memory();
    return (budget.total_bytes() - budget.runtime_bytes()) / kMib;
  };
  const int64_t usual_mib = planned_mib({}, 0);
  EXPECT_GT(usual_mib, kFreeMib - 3000);
  EXPECT_LT(planned_mib({0, 1}, 3000), kFreeMib - 3000);
  EXPECT_EQ(planned_mib({0, 1}, 700), usual_mib) << "that is within the allowance";
  EXPECT_EQ(planned_mib({0, 1, 2}, 3000), usual_mib) << "those are other ranks' connections";
}

TEST(SplitTest, CutsExpertsByColumnsOnlyWhereBlocksDivide) {
  const v1::Topology topology = WithGpus({80000, 80000, 80000});
  ASSERT_OK_AND_ASSIGN(const v1::Plan two, MakePlan(topology, Large(), {.split = "tensor"}));
  EXPECT_EQ(Size(two.ranks(1).layers(0).experts()), 64);
  EXPECT_EQ(Size(two.ranks(1).layers(0).expert_columns()), 768);
  ASSERT_OK_AND_ASSIGN(const v1::Plan three,
                       MakePlan(topology, Large(), {.ranks = 3, .split = "tensor"}));
  EXPECT_EQ(Size(three.ranks(1).layers(0).experts()), 128);
  EXPECT_EQ(Size(three.ranks(1).layers(0).expert_columns()), 256);
}

TEST(SplitTest, ReplicatesKvHeadsOnlyWhenThereAreTooFew) {
  for (const auto& [ranks, copies] : {std::pair{1, 1}, {2, 1}, {3, 1}, {4, 1}, {8, 2}}) {
    ASSERT_OK_AND_ASSIGN(const v1::Plan plan,
                         MakePlan(Machine({24}), Large(), {.ranks = ranks, .split = "tensor"}));
    // Three ranks take turns at holding two of the four.
    const int64_t all_heads_bytes = int64_t{plan.kv_pages()} * kPageTokens * 48 * 4 * 128 * 4;
    for (const v1::RankPlan& rank : plan.ranks()) {
      EXPECT_EQ(rank.memory().kv_bytes(), all_heads_bytes * copies / ranks) << ranks;
    }
  }
}

TEST(SizingTest, TakesOnlyWhatIsNeeded) {
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan,
                       MakePlan(WithGpus({80000}), Large(), {.context = 9000, .parallel = 3}));
  EXPECT_EQ(plan.step_rows(), 8192);
  EXPECT_EQ(plan.kv_pages(), 3 * DivideUp(9000, kPageTokens));
}

TEST(ContextTest, IsTheTrainedLengthUpTo256K) {
  ASSERT_OK_AND_ASSIGN(const v1::Plan roomy, MakePlan(WithGpus({80000}), Large(), {}));
  EXPECT_EQ(roomy.context(), 40960);
  EXPECT_EQ(roomy.parallel(), 16);
  const ModelSpec model = ModelOf({.trained_context = 1 << 20});
  EXPECT_EQ(MakePlan(WithGpus({140000}), model, {})->context(), 262144);
}

TEST(ContextTest, ExpertsAreOffloadedFor64KButNotForMore) {
  const ModelSpec model = ModelOf({.trained_context = 262144});
  for (const int64_t mib : {6144, 10240, 11264, 12288}) {
    ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(WithGpus({mib, mib}), model, {}));
    EXPECT_EQ(plan.context(), 65536) << mib;
    EXPECT_TRUE(plan.ranks(0).has_tiers()) << mib;
  }
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(WithGpus({16384, 16384}), model, {}));
  EXPECT_EQ(plan.context(), 131072);
  EXPECT_FALSE(plan.ranks(0).has_tiers());
}

TEST(ContextTest, ADenseModelGetsTheMostThatFitsBesideEfficientChunks) {
  const ModelSpec dense = ModelOf({.experts = 0, .width = 4096});
  ASSERT_OK_AND_ASSIGN(const v1::Plan tight, MakePlan(WithGpus({5000}), dense, {}));
  EXPECT_LT(tight.context(), 40960);
  EXPECT_GE(tight.step_rows(), 2048);
  EXPECT_GT(Bytes(tight.ranks(0)), 4720 * kMib);
}

TEST(SizingTest, CpuRanksLeaveRoomUnlessTheyAreGivenABudget) {
  const ModelSpec model = ModelOf({.trained_context = 262144});
  const v1::Topology topology = Machine({8}, 32768);
  ASSERT_OK_AND_ASSIGN(const v1::Plan modest, MakePlan(topology, model, {.ranks = 1}));
  EXPECT_LT(Bytes(modest.ranks(0)), 24576 * kMib);
  EXPECT_EQ(modest.step_rows(), 256);
  ASSERT_OK_AND_ASSIGN(const v1::Plan full,
                       MakePlan(topology, model, {.ranks = 1, .ram_mib = 30000}));
  EXPECT_NEAR(static_cast<double>(Bytes(full.ranks(0))) / kMib, 29995, 5);
}

TEST(SizingTest, IdleConversationsGetTwoContextsWhereRamAllows) {
  const auto plan = [](const PlanOptions& options) {
    return MakePlan(WithGpus({24000, 24000}), Large(), options);
  };
  EXPECT_EQ(plan({})->parked_pages(), 2 * 40960 / kPageTokens);
  EXPECT_EQ(plan({.conversation_cache_mib = 600})->parked_pages(), 100);
  EXPECT_NEAR(plan({.ram_mib = 1200})->parked_pages(), 195, 5);
  const absl::StatusOr<v1::Plan> refusal = plan({.conversation_cache_mib = 70000});
  EXPECT_THAT(refusal, FailsWith("the conversation cache does not fit in RAM"));
  EXPECT_OK(plan({.conversation_cache_mib = Suggested(refusal, "--conversation-cache-mib")}));
}

TEST(RefusalTest, SuggestsTheNearestValuesThatFit) {
  const v1::Topology topology = WithGpus({24000});
  const auto plan = [&](int context, int64_t vram_mib) {
    return MakePlan(topology, Large(), {.context = context, .vram_mib = vram_mib});
  };
  const absl::StatusOr<v1::Plan> refusal = plan(40000, 4000);
  EXPECT_THAT(refusal, AllOf(FailsWith("rank 0's --vram-mib 4000"), FailsWith("it needs 5"),
                             FailsWith("only 4194304000 bytes (4000 MiB) are free")));
  EXPECT_OK(plan(Suggested(refusal, "--context"), 4000));
  EXPECT_FALSE(plan(Suggested(refusal, "--context") + 1, 4000).ok());
  EXPECT_OK(plan(40000, Suggested(refusal, "--vram-mib")));
  EXPECT_FALSE(plan(40000, Suggested(refusal, "--vram-mib") - 1).ok());
}

TEST(RefusalTest, SuggestsOtherDevicesButNeverFallsBack) {
  const ModelSpec dense = testing::ModelOf({.experts = 0, .width = 128 * 768});
  EXPECT_THAT(MakePlan(WithGpus({8000, 8000, 8100}), dense, {}),
              FailsWith("It would fit with --ranks 3, or with --devices cpu"));
  EXPECT_THAT(MakePlan(WithGpus({19000}), dense, {.devices = "0,0"}),
              FailsWith("the VRAM of GPU 0"));
  EXPECT_THAT(MakePlan(Machine({4}, 8000), dense, {}), FailsWith("a smaller quantisation"));

  v1::Topology broken = Machine({4});
  broken.add_gpu_problems("the driver is missing");
  EXPECT_THAT(MakePlan(broken, Large(), {}),
              FailsWith("the driver is missing. To run on the CPU, give --devices cpu"));
  EXPECT_OK(MakePlan(broken, Large(), {.devices = "cpu"}));
}

TEST(RefusalTest, NamesABadOption) {
  const auto plan = [](const PlanOptions& options) {
    return MakePlan(WithGpus({24000, 24000}), Large(), options);
  };
  EXPECT_THAT(plan({.devices = "0,5"}), FailsWith("\"5\" names no usable GPU: 0 is Card"));
  EXPECT_THAT(plan({.devices = "0,"}), FailsWith("\"\" names no usable GPU"));
  EXPECT_THAT(plan({.devices = "GPU-"}), FailsWith("more than one"));
  EXPECT_THAT(plan({.devices = "0", .ranks = 2}), FailsWith("the --devices list has 1"));
  EXPECT_THAT(plan({.ranks = 3}), FailsWith("the number of usable GPUs is 2"));
  EXPECT_THAT(plan({.ranks = 0}), FailsWith("--ranks is 0"));
  EXPECT_THAT(plan({.split = "diagonal"}), FailsWith("must be auto, tensor, layer or expert"));
  EXPECT_THAT(plan({.context = -4}), FailsWith("--context is -4"));
  EXPECT_THAT(plan({.parallel = 1000}), FailsWith("--parallel is 1000"));
  EXPECT_THAT(plan({.ram_mib = int64_t{1} << 60}), FailsWith("--ram-mib is"));
}

}  // namespace
}  // namespace yoke

#include "absl/strings/str_join.h"
#include "common/base/arithmetic.h"
#include "coordinator/plan/describe.h"
#include "coordinator/plan/placement.h"
#include "coordinator/plan/planner.h"
#include "tests/coordinator/plan/examples.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using testing::AddGpu;
using testing::Affinities;
using ::testing::AllOf;
using ::testing::ElementsAre;
using testing::FailsWith;
using ::testing::HasSubstr;
using testing::Large;
using testing::SetLink;
using testing::WithGpus;

std::vector<std::string> Ranking(const v1::Topology& topology, const PlanOptions& options = {}) {
  const absl::StatusOr<v1::Plan> plan = MakePlan(topology, Large(), options);
  if (!plan.ok()) return {plan.status().ToString()};
  std::vector<std::string> sets;
  for (const v1::Subset& subset : plan->subsets()) sets.push_back(absl::StrJoin(subset.gpus(), ""));
  return sets;
}

v1::Topology EveryKindOfLink() {
  v1::Topology topology = WithGpus({24000, 24000, 24000, 24000});
  SetLink(topology, 0, 1, v1::PCIE_PATH_NODE);
  SetLink(topology, 0, 2, v1::PCIE_PATH_PXB);
  SetLink(topology, 1, 2, v1::PCIE_PATH_PHB);
  SetLink(topology, 1, 3, v1::PCIE_PATH_SYS, 2);
  SetLink(topology, 2, 3, v1::PCIE_PATH_PIX);
  return topology;
}

TEST(SubsetTest, LinksDecideAmongPairsThatFit) {
  const v1::Topology topology = EveryKindOfLink();
  EXPECT_THAT(Ranking(topology), ElementsAre("13", "23", "02", "12", "01", "03"));
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(topology, Large(), {}));
  EXPECT_THAT(plan.subsets(0).reason(), HasSubstr("NV2"));
  EXPECT_EQ(plan.ranks(1).gpu_uuid(), "GPU-3abc");
  EXPECT_THAT(DrawPlan(plan, topology),
              AllOf(HasSubstr("rank 1: GPU 3 (Card), cores 8-15"), HasSubstr("->  1. GPUs 1,3")));
}

TEST(SubsetTest, AnotherSubsetCanBeLaunched) {
  EXPECT_THAT(Affinities(EveryKindOfLink(), {.subset = 3}), ElementsAre("0/0/0-7", "2/0/8-15"));
  EXPECT_THAT(MakePlan(EveryKindOfLink(), Large(), {.subset = 7}), FailsWith("from 1 to 6"));
}

TEST(SubsetTest, ASecondInstanceGetsTheOtherPairAndOtherCores) {
  v1::Topology topology = EveryKindOfLink();
  EXPECT_THAT(Affinities(topology, {.shares_machine = true}), ElementsAre("1/0/4-7", "3/0/12-15"));
  for (const int gpu : {1, 3}) topology.mutable_gpus(gpu)->set_claimed(true);
  EXPECT_THAT(Affinities(topology), ElementsAre("0/0/0-3", "2/0/8-11"));
}

TEST(SubsetTest, FitComesBeforeLinks) {
  v1::Topology topology = WithGpus({8000, 8000, 16000});
  SetLink(topology, 0, 1, v1::PCIE_PATH_PIX, 4);
  SetLink(topology, 1, 2, v1::PCIE_PATH_PHB);
  EXPECT_THAT(Ranking(topology), ElementsAre("12", "02", "01"));
}

TEST(SubsetTest, AFullCardIsLeftOutWithItsReason) {
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(WithGpus({300, 24000}), Large(), {}));
  EXPECT_THAT(GpuIndices(plan), ElementsAre(1));
  EXPECT_THAT(plan.left_out(), ElementsAre(HasSubstr("GPU 0 is too full: it has 300 MiB")));
}

TEST(SubsetTest, ACardOnEachSocketWinsOnceExpertsSpill) {
  const auto machine = [](int64_t mib) {
    v1::Topology topology = testing::Machine({8, 8});
    for (const int node : {0, 0, 2}) AddGpu(topology, mib, node);
    SetLink(topology, 0, 1, v1::PCIE_PATH_PIX);
    return topology;
  };
  EXPECT_EQ(Ranking(machine(24000)).front(), "01");
  EXPECT_THAT(Ranking(machine(4000)), ElementsAre("02", "12", "01"));
}

TEST(SubsetTest, ASetIsTimedAsItWouldLaunch) {
  v1::Topology topology = WithGpus({5000, 20000, 20000});
  SetLink(topology, 0, 1, v1::PCIE_PATH_PIX, 4);
  for (const int subset : {1, 2, 3}) {
    ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(topology, Large(), {.subset = subset}));
    EXPECT_EQ(plan.subsets(subset - 1).request_seconds(), plan.prediction().request_seconds());
  }
}

TEST(SubsetTest, LocalCoresAndPeerAccessCount) {
  v1::Topology topology = testing::Machine({0, 16});
  for (const int node : {0, 0, 2, 2}) AddGpu(topology, 24000, node);
  for (const int first : {0, 2}) SetLink(topology, first, first + 1, v1::PCIE_PATH_PIX);
  EXPECT_EQ(Ranking(topology).front(), "23");
  SetLink(topology, 0, 1, v1::PCIE_PATH_PXB);
  topology.mutable_links()->rbegin()->set_peer_access(v1::PEER_ACCESS_NO);
  EXPECT_EQ(Ranking(topology).front(), "01");
}

TEST(SubsetTest, ALinkThatMeasuresBadlyIsPointedOut) {
  v1::Rates rates;
  v1::ExchangeRates& sums = *rates.add_exchanges();
  for (const int gpu : {1, 3}) sums.add_gpus(gpu);
  sums.set_latency_seconds(5e-3);
  sums.set_bytes_per_second(1e8);
  sums.set_needs_p2p_off(true);
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(EveryKindOfLink(), Large(), {}, rates));
  EXPECT_THAT(DrawPlan(plan, EveryKindOfLink()),
              AllOf(HasSubstr("--subset 2 may be faster"), HasSubstr("only without peer-to-peer")));
}

TEST(SubsetTest, AFilesOldCardsAndLimitsAreShown) {
  v1::Topology topology = WithGpus({24000, 24000});
  topology.mutable_gpus(0)->set_compute_capability(61);
  topology.set_free_ram_bytes(300 * kMib);
  topology.set_cpu_quota(2);
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(topology, Large(), {}));
  EXPECT_THAT(DrawPlan(plan, topology),
              AllOf(HasSubstr("left out: GPU 0 (Card) has compute capability 6.1"),
                    HasSubstr("may take 300 MiB"), HasSubstr("the time of 2 cores")));
}

TEST(SubsetTest, ALargerCardHoldsMoreWhereExpertsSpill) {
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan,
                       MakePlan(WithGpus({12000, 4000}), Large(), {.subset = 1}));
  EXPECT_GT(plan.ranks(0).tiers().cache().bytes(), 3 * plan.ranks(1).tiers().cache().bytes());
  EXPECT_GT(plan.ranks(0).memory().total_bytes(), 11500 * kMib);
}

TEST(SubsetTest, SharesFollowEachCardsRoom) {
  for (const char* split : {"tensor", "layer", "expert"}) {
    ASSERT_OK_AND_ASSIGN(const v1::Plan plan,
                         MakePlan(WithGpus({20000, 6000}), Large(), {.split = split}));
    ASSERT_EQ(plan.ranks_size(), 2) << split;
    EXPECT_GT(plan.ranks(0).memory().weight_bytes(), 2 * plan.ranks(1).memory().weight_bytes());
    EXPECT_GT(plan.ranks(1).memory().weight_bytes(), 1000 * kMib) << split;
  }
}

}  // namespace
}  // namespace yoke

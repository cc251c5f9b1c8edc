#include "coordinator/plan/hosts.h"

#include "common/model/flow.h"
#include "coordinator/plan/planner.h"
#include "tests/coordinator/plan/examples.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using testing::FailsWith;
using testing::Large;
using testing::WithGpus;

v1::Topology Joined(v1::Topology first, const v1::Topology& second) {
  *first.add_joined_hosts() = second;
  return first;
}

PlanOptions OnTwoHosts(PlanOptions options = {}, const std::string& second_devices = "") {
  options.hosts = {{"first", options.devices}, {"second", second_devices}};
  options.context = 8192;
  return options;
}

v1::Rates Network(double latency_seconds, double bytes_per_second) {
  v1::Rates rates;
  v1::NetworkRates& link = *rates.add_network();
  link.set_second_host(1);
  link.set_latency_seconds(latency_seconds);
  link.set_bytes_per_second(bytes_per_second);
  return rates;
}

TEST(HostsTest, LinkedCardsShareTensorsWithinAHostAndATokenCrossesTheNetworkOnce) {
  v1::Topology host = WithGpus({24000, 24000});
  testing::SetLink(host, 0, 1, v1::PCIE_PATH_PIX, /*nvlinks=*/4);
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(Joined(host, host), Large(), OnTwoHosts()));
  EXPECT_EQ(plan.split(), "hybrid");
  EXPECT_EQ(RanksOfHosts(plan), (std::vector<Interval>{{0, 2}, {2, 4}}));
  const Flow flow = FlowOf(plan);
  int crossings = 0;
  for (const Block& block : flow.blocks) {
    EXPECT_EQ(block.owners.size(), 2);
    EXPECT_TRUE(block.after.has_groups());
    crossings += block.after.sources == block.after.targets ? 0 : 1;
  }
  EXPECT_EQ(crossings, 1);
  EXPECT_EQ(flow.stages, 2);
}

TEST(HostsTest, TheMeasuredLinkDecidesTheSplitAndItsCost) {
  const v1::Topology cluster = Joined(WithGpus({24000}), WithGpus({24000}));
  ASSERT_OK_AND_ASSIGN(const v1::Plan fast,
                       MakePlan(cluster, Large(), OnTwoHosts(), Network(1e-6, 1e11)));
  EXPECT_EQ(fast.split(), "tensor");
  ASSERT_OK_AND_ASSIGN(const v1::Plan slow,
                       MakePlan(cluster, Large(), OnTwoHosts(), Network(1e-3, 1e8)));
  EXPECT_EQ(slow.split(), "layer");
  // A row of 2,048 floats goes there, and a token of under 200 bytes comes back.
  EXPECT_NEAR(slow.prediction().decode_steps(0).exchange_seconds(), 2e-3 + 8192 / 1e8, 2e-6);
}

TEST(HostsTest, ControlMessagesDelayATokenUnlessALaterStageLeavesTheCoordinatorCores) {
  const v1::Topology cluster = Joined(WithGpus({}), WithGpus({}));
  const auto delay_seconds = [&](int ranks) {
    const PlanOptions options = OnTwoHosts({.ranks = ranks, .split = "layer"});
    v1::Rates rates = Network(1e-4, 1e8);
    const v1::Plan without = MakePlan(cluster, Large(), options, rates).value();
    rates.set_control_seconds(3e-4);
    const v1::Plan with = MakePlan(cluster, Large(), options, rates).value();
    return with.prediction().decode_steps(0).seconds() -
           without.prediction().decode_steps(0).seconds();
  };
  EXPECT_NEAR(delay_seconds(2), 3e-4, 1e-9);
  EXPECT_EQ(delay_seconds(4), 0);
}

TEST(HostsTest, EachRankFitsItsOwnHostThoughTheGpusHaveTheSameNumber) {
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(Joined(WithGpus({24000}), WithGpus({6000})),
                                                     Large(), OnTwoHosts()));
  EXPECT_GT(plan.ranks(0).memory().total_bytes(), int64_t{12000} << 20);
  EXPECT_LT(plan.ranks(1).memory().total_bytes(), int64_t{6000} << 20);
}

TEST(HostsTest, ExpertsAreOffloadedToTheRamOfTheirOwnHost) {
  v1::Topology small = testing::Machine({16}, /*mib_per_node=*/3000);
  testing::AddGpu(small, 4000);
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(Joined(WithGpus({4000}), small), Large(),
                                                     OnTwoHosts({.split = "layer"})));
  EXPECT_EQ(plan.ranks(0).tiers().file_bytes(), 0);
  EXPECT_LT(plan.ranks(1).tiers().hot_bytes(), int64_t{3000} << 20);
  EXPECT_FALSE(SharedFlowOf(plan).has_value());
}

TEST(HostsTest, AHostThatCannotTakePartIsNamed) {
  const v1::Topology cluster = Joined(WithGpus({24000}), WithGpus({}));
  EXPECT_THAT(MakePlan(cluster, Large(), OnTwoHosts()),
              FailsWith("host 1 (second): it has 0 usable GPUs"));
  EXPECT_THAT(MakePlan(cluster, Large(), OnTwoHosts({}, "cpu")),
              FailsWith("host 1 (second): its --devices is cpu, but the server runs on GPUs"));
  EXPECT_THAT(MakePlan(Joined(WithGpus({24000}), WithGpus({24000})), Large(),
                       OnTwoHosts({.devices = "0", .ranks = 3}, "0")),
              FailsWith("--ranks is 3, but the hosts' --devices make 2"));
}

}  // namespace
}  // namespace yoke

#include "coordinator/cluster/roster.h"

#include "common/base/arithmetic.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using testing::FailsWith;

// A host with cards named `name`-0, `name`-1 and so on, and with two cores from `first_core` on.
internal::Offer OfferOf(const std::string& name, const std::vector<int64_t>& free_mib,
                        int first_core = 0) {
  internal::Offer offer;
  offer.set_hostname(name);
  v1::Topology& topology = *offer.mutable_topology();
  topology.set_free_ram_bytes(4096 * kMib);
  v1::NumaNode& node = *topology.add_nodes();
  node.add_cpus(first_core);
  node.add_cpus(first_core + 1);
  for (int index = 0; const int64_t mib : free_mib) {
    v1::Gpu& gpu = *topology.add_gpus();
    gpu.set_uuid(name + "-" + std::to_string(index));
    gpu.set_index(index++);
    gpu.set_free_bytes(mib * kMib);
  }
  return offer;
}

// Host 1 has had ranks of 10,000 and 20,000 MiB, and has left.
class VacancyTest : public ::testing::Test {
 protected:
  VacancyTest() {
    v1::Plan& plan = *assignment_.mutable_plan();
    plan.add_hosts("server");
    plan.add_hosts("old");
    plan.add_ranks()->set_gpu_uuid("server-0");
    for (const int gpu : {0, 1}) {
      v1::RankPlan& rank = *plan.add_ranks();
      rank.set_host(1);
      rank.set_gpu(gpu);
      rank.set_gpu_uuid("old-" + std::to_string(gpu));
      rank.mutable_memory()->set_total_bytes(kMib * 10000 * (gpu + 1));
      rank.mutable_tiers()->set_hot_bytes(1000 * kMib);
    }
    Roster::Outbox first;
    EXPECT_OK(roster_.Add(OfferOf("old", {24000, 24000}), first));
    EXPECT_EQ(roster_.Settle().size(), 1);
    Start();
    roster_.StopWorkers();
    roster_.Remove(first);
  }

  v1::Plan Start() {
    return roster_.StartWorkers(assignment_, {}, [](int /*rank*/, const auto& /*message*/) {});
  }

  internal::HostCommand LastCommand() {
    internal::HostCommand last;
    while (const auto command = outbox_.TryPop()) last = **command;
    return last;
  }

  internal::Assignment assignment_;
  Roster::Outbox outbox_;
  Roster roster_{2, [](std::string_view /*line*/) {}};
};

TEST_F(VacancyTest, RanksMoveToOtherGpusAndCoresWithTheirSizes) {
  ASSERT_OK(roster_.Add(OfferOf("new", {21000, 4000, 11000}, /*first_core=*/8), outbox_));
  const v1::Plan plan = Start();
  EXPECT_EQ(LastCommand().start().assignment().plan().DebugString(), plan.DebugString());
  EXPECT_EQ(plan.ranks(0).gpu_uuid(), "server-0");
  EXPECT_EQ(plan.ranks(1).gpu_uuid(), "new-2");
  EXPECT_EQ(plan.ranks(1).gpu(), 2);
  EXPECT_EQ(plan.ranks(1).cpus(), "9");
  EXPECT_EQ(plan.ranks(2).gpu_uuid(), "new-0");
  EXPECT_EQ(plan.ranks(2).memory().total_bytes(), 20000 * kMib);
}

TEST_F(VacancyTest, RanksKeepTheGpusThatAreStillThere) {
  ASSERT_OK(roster_.Add(OfferOf("old", {23000, 21000, 48000}), outbox_));
  const v1::Plan plan = Start();
  EXPECT_EQ(plan.ranks(1).gpu_uuid(), "old-0");
  EXPECT_EQ(plan.ranks(2).gpu_uuid(), "old-1");
}

TEST_F(VacancyTest, TooFewGpusAreRefusedButMemoryMayStillComeFree) {
  const absl::Status few = roster_.Add(OfferOf("new", {48000}), outbox_);
  EXPECT_TRUE(absl::IsFailedPrecondition(few));
  EXPECT_THAT(few, FailsWith("needs 2 GPUs, and it offers 1"));
  const absl::Status full = roster_.Add(OfferOf("new", {16000, 12000}), outbox_);
  EXPECT_TRUE(absl::IsResourceExhausted(full));
  EXPECT_THAT(full, FailsWith("20000 MiB free in the VRAM of GPU 0"));

  internal::Offer offer = OfferOf("new", {24000, 24000});
  offer.set_devices("1,1");
  EXPECT_THAT(roster_.Add(offer, outbox_), FailsWith("30000 MiB free in the VRAM of GPU 1"));
  offer.clear_devices();
  offer.mutable_topology()->set_free_ram_bytes(1500 * kMib);
  EXPECT_THAT(roster_.Add(offer, outbox_), FailsWith("2000 MiB free in RAM"));
  EXPECT_FALSE(roster_.IsConnected(1));
}

TEST_F(VacancyTest, ASuccessorLeavesIfThePlanHasOutgrownIt) {
  ASSERT_OK(roster_.Add(OfferOf("new", {21000, 21000}), outbox_));
  assignment_.mutable_plan()->mutable_ranks(1)->mutable_memory()->set_total_bytes(22000 * kMib);
  Start();
  EXPECT_THAT(LastCommand().dismissal().message(), ::testing::HasSubstr("22000 MiB"));
  EXPECT_FALSE(roster_.IsConnected(1));
}

TEST_F(VacancyTest, ASuccessorIsNotSentAwayForTheFaultOfAnother) {
  ASSERT_OK(roster_.Add(OfferOf("new", {24000, 24000}), outbox_));
  roster_.Dismiss(1, "it fails");
  EXPECT_TRUE(roster_.IsConnected(1));
  Start();
  roster_.Dismiss(1, "it fails");
  EXPECT_FALSE(roster_.IsConnected(1));
}

TEST(RosterTest, AHostMustOfferItsPartOfTheRanks) {
  Roster roster(2, [](std::string_view /*line*/) {});
  roster.Require(/*on_cpus=*/false, /*ranks=*/4);
  Roster::Outbox outbox;
  const absl::Status status = roster.Add(OfferOf("small", {24000}), outbox);
  EXPECT_TRUE(absl::IsFailedPrecondition(status));
  EXPECT_THAT(status, FailsWith("it has 1 usable GPUs, and needs 2"));
}

}  // namespace
}  // namespace yoke

// The order in which models get their turns, on a clock that the test moves.
#include "coordinator/service/model_leases.h"

#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using namespace std::chrono_literals;
using Lease = std::shared_ptr<ModelLeases::Lease>;

constexpr int kNoChange = -2;
constexpr int kUnload = -1;

class ModelLeasesTest : public ::testing::Test {
 protected:
  ModelLeasesTest() { Load(0, 1h); }

  Lease Request(int model) { return leases_.Request(model).value(); }
  static bool IsGranted(const Lease& lease) { return lease->Await(0ms).value() != nullptr; }

  int TakeChange(std::optional<ModelLeases::Clock::duration> idle_limit = {}) {
    const auto change = leases_.TakeChange(idle_limit);
    return change ? change->next.value_or(kUnload) : kNoChange;
  }

  void Load(int model, std::chrono::seconds time) {
    now_ += time;
    leases_.SetResident(std::make_shared<ResidentModel>(model));
  }

  ModelLeases::Clock::time_point now_;
  ModelLeases leases_{[this] { return now_; }};
};

TEST_F(ModelLeasesTest, AStreamOfRequestsCannotStarveAnotherModel) {
  Lease running = Request(0);
  Lease other = Request(1);
  const Lease later = Request(0);
  EXPECT_TRUE(IsGranted(running));
  EXPECT_FALSE(IsGranted(later));
  EXPECT_EQ(TakeChange(), kNoChange);

  running.reset();
  EXPECT_EQ(TakeChange(), 1);
  Load(1, 0s);
  EXPECT_TRUE(IsGranted(other));
  other.reset();
  EXPECT_EQ(TakeChange(), 0);
  Load(0, 0s);
  EXPECT_TRUE(IsGranted(later));
}

TEST_F(ModelLeasesTest, TheOldestRequestPicksTheModelAndBringsAllOfItsKind) {
  const std::vector<Lease> leases = {Request(2), Request(1), Request(2)};
  EXPECT_EQ(leases_.CountWaiting(2), 2);
  EXPECT_EQ(TakeChange(), 2);
  Load(2, 0s);
  EXPECT_TRUE(IsGranted(leases[0]) && IsGranted(leases[2]));
  EXPECT_FALSE(IsGranted(leases[1]));
}

TEST_F(ModelLeasesTest, ATurnLastsAsLongAsItsLoadTook) {
  Lease agent = Request(1);
  EXPECT_EQ(TakeChange(), 1);
  const Lease other = Request(0);
  Load(1, 30s);
  for (int second = 1; second < 30; ++second) {
    agent.reset();
    now_ += 1s;
    ASSERT_EQ(TakeChange(), kNoChange) << second;
    agent = Request(1);
    ASSERT_TRUE(IsGranted(agent)) << second;
  }
  now_ += 1s;
  agent = Request(1);
  EXPECT_FALSE(IsGranted(agent));
  EXPECT_EQ(TakeChange(), 0);
}

TEST_F(ModelLeasesTest, AnIdleModelGivesUpItsTurn) {
  Lease only = Request(1);
  EXPECT_EQ(TakeChange(), 1);
  const Lease other = Request(0);
  Load(1, 30s);
  only.reset();
  now_ += ModelLeases::kToolTime;
  EXPECT_EQ(TakeChange(), 0);
}

TEST_F(ModelLeasesTest, AClientThatLeavesCallsTheSwapOff) {
  Lease other = Request(1);
  Lease queued = Request(0);
  other.reset();
  EXPECT_TRUE(IsGranted(queued));
  queued.reset();
  EXPECT_EQ(TakeChange(), kNoChange);
}

TEST_F(ModelLeasesTest, IdleTimeRunsFromTheEndOfTheLastRequest) {
  Lease lease = Request(0);
  now_ += 1h;
  EXPECT_EQ(TakeChange(10s), kNoChange);
  lease.reset();
  now_ += 9s;
  EXPECT_EQ(TakeChange(10s), kNoChange);
  now_ += 1s;
  EXPECT_EQ(TakeChange(10s), kUnload);
  EXPECT_EQ(TakeChange(10s), kNoChange);
  lease = Request(0);
  EXPECT_FALSE(IsGranted(lease));
  EXPECT_EQ(TakeChange(10s), 0);
}

TEST_F(ModelLeasesTest, AFailedLoadCostsOnlyItsOwnRequests) {
  const Lease broken = Request(1);
  const Lease sound = Request(0);
  EXPECT_EQ(TakeChange(), 1);
  leases_.Refuse(1, absl::UnavailableError("no room"));
  EXPECT_THAT(broken->Await(0ms), testing::FailsWith("no room"));
  EXPECT_EQ(TakeChange(), 0);
}

TEST_F(ModelLeasesTest, AfterTheCloseOnlyTheResidentModelServes) {
  const Lease other = Request(1);
  const Lease queued = Request(0);
  leases_.Close(absl::UnavailableError("stopping"));
  EXPECT_THAT(other->Await(0ms), testing::FailsWith("stopping"));
  EXPECT_THAT(leases_.Request(1), testing::FailsWith("stopping"));
  EXPECT_TRUE(IsGranted(queued));
}

}  // namespace
}  // namespace yoke

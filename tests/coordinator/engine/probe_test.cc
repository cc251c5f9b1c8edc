// The test of the links, and the measuring of rates.
#include "coordinator/supervisor/probe.h"

#include <sys/wait.h>

#include "coordinator/supervisor/link_trial.h"
#include "tests/coordinator/engine/rig/engine_rig.h"
#include "tests/support/status_matchers.h"

namespace yoke::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

TEST(ProbeTest, MeasuresRamAndSumsOnCpuRanks) {
  const EngineOptions engine = ReferenceEngine({.ranks = 2});
  ASSERT_OK_AND_ASSIGN(const ProbeReport report, ProbeRanks(engine.plan, engine.workers));
  EXPECT_THAT(report.rates.gpus(), IsEmpty());
  ASSERT_GE(report.rates.nodes_size(), 1);
  EXPECT_EQ(report.rates.nodes(0).node(), engine.plan.ranks(0).numa_node());
  // Wide enough for a busy machine under a sanitizer, but not for a loop that was optimised away.
  EXPECT_THAT(report.rates.nodes(0).ram_bytes_per_second(),
              AllOf(::testing::Gt(1e6), ::testing::Lt(2e12)));
  ASSERT_EQ(report.rates.exchanges_size(), 1);
  const v1::ExchangeRates& sums = report.rates.exchanges(0);
  EXPECT_THAT(sums.gpus(), ElementsAre(-1, -1));
  EXPECT_GT(sums.latency_seconds(), 1e-8);
  EXPECT_GT(sums.bytes_per_second(), 1e5);
  EXPECT_FALSE(sums.needs_p2p_off());
}

TEST(LinkTrialTest, EachMeasurementHasADeadlineOfItsOwn) {
  v1::Plan plan;
  plan.add_ranks()->set_gpu(-1);
  plan.add_ranks()->set_gpu(-1);
  LinkTrial trial(plan, {.link_limit = 30s});
  trial.Note(1, {});
  for (int measurement = 0; measurement < 3; ++measurement) {
    trial.Note(0, {});
    EXPECT_OK(trial.Wait(20s));
  }
  EXPECT_TRUE(absl::IsDeadlineExceeded(trial.Wait(20s)));
}

class FaultyLinkTest : public ::testing::Test {
 protected:
  void SetUp() override {
    ClearEnvironment();
    for (const int gpu : {0, 2}) plan_.add_ranks()->set_gpu(gpu);
  }

  void TearDown() override {
    ClearEnvironment();
    EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1) << "a child is left";
  }

  static void ClearEnvironment() {
    for (const char* name : {"FAULT", "P2P_FAULT", "CUMEM_FAULT", "NO_PEERS", "AWAITS_PEERS",
                             "NCCL_P2P_DISABLE", "NCCL_CUMEM_HOST_ENABLE"}) {
      unsetenv(name);
    }
  }

  // See rig/faulty_link_main.cc for the variables.
  absl::StatusOr<ProbeReport> Probe(const std::map<std::string, std::string>& variables) {
    ClearEnvironment();
    options_.link_limit = 30s;
    for (const auto& [name, value] : variables) {
      setenv(name.c_str(), value.c_str(), 1);
      if (value == "hang") options_.link_limit = 500ms;
    }
    return ProbeRanks(plan_, options_);
  }

  v1::Plan plan_;
  WorkerOptions options_{.program = FAULTY_LINK_WORKER};
};

TEST_F(FaultyLinkTest, SoundLinksKeepPeerToPeerAndRatesAreJoined) {
  ASSERT_OK_AND_ASSIGN(const ProbeReport report, Probe({}));
  EXPECT_THAT(report.warnings, IsEmpty());
  ASSERT_EQ(report.rates.gpus_size(), 2);
  EXPECT_EQ(report.rates.gpus(1).gpu(), 2);
  EXPECT_EQ(report.rates.nodes(0).ram_bytes_per_second(), 20);
  ASSERT_EQ(report.rates.exchanges_size(), 1);
  EXPECT_FALSE(report.rates.exchanges(0).needs_p2p_off());
  EXPECT_EQ(report.rates.exchanges(0).free_vram_bytes().at(0), 100);
  EXPECT_EQ(report.rates.exchanges(0).free_vram_bytes().at(2), 102);
}

TEST_F(FaultyLinkTest, AHangOrAWrongValueIsTriedAgainWithoutPeerToPeer) {
  for (const auto& [fault, cause] :
       {std::pair{"hang", "did not end within 0.5 s"}, {"corrupt", "a wrong sum"}}) {
    ASSERT_OK_AND_ASSIGN(const ProbeReport report, Probe({{"P2P_FAULT", fault}}));
    EXPECT_THAT(report.warnings,
                ElementsAre(AllOf(HasSubstr("GPUs 0, 2"), HasSubstr(cause),
                                  HasSubstr("without peer-to-peer"), HasSubstr("iommu=pt"))));
    EXPECT_TRUE(report.rates.exchanges(0).needs_p2p_off());
    EXPECT_FALSE(report.workarounds.cumem_host_off);
  }
}

TEST_F(FaultyLinkTest, AnErrorOrACrashIsTriedAgainWithOtherHostBuffers) {
  for (const auto& [fault, cause] :
       {std::pair{"error", "unhandled cuda error"}, {"crash", "signal 6"}}) {
    ASSERT_OK_AND_ASSIGN(const ProbeReport report, Probe({{"CUMEM_FAULT", fault}}));
    EXPECT_THAT(report.warnings,
                ElementsAre(AllOf(HasSubstr(cause), HasSubstr("NCCL_CUMEM_HOST_ENABLE=0"))));
    EXPECT_TRUE(report.workarounds.cumem_host_off);
    EXPECT_FALSE(report.workarounds.p2p_off);
  }
}

TEST_F(FaultyLinkTest, BothWorkaroundsMayBeNeeded) {
  ASSERT_OK_AND_ASSIGN(const ProbeReport report,
                       Probe({{"CUMEM_FAULT", "crash"}, {"P2P_FAULT", "corrupt"}}));
  EXPECT_THAT(report.warnings, ElementsAre(HasSubstr("/dev/shm"), HasSubstr("iommu=pt")));
  EXPECT_TRUE(report.workarounds.cumem_host_off && report.workarounds.p2p_off);
}

TEST_F(FaultyLinkTest, CardsWithoutPeerToPeerAreNeverToldToMendIt) {
  ASSERT_OK_AND_ASSIGN(const ProbeReport report,
                       Probe({{"NO_PEERS", ""}, {"CUMEM_FAULT", "hang"}}));
  EXPECT_THAT(report.warnings, ElementsAre(::testing::Not(HasSubstr("peer-to-peer"))));
  EXPECT_THAT(Probe({{"NO_PEERS", ""}, {"FAULT", "error"}}),
              FailsWith("GPUs 0, 2 cannot exchange data: the worker of rank 1"));
}

TEST_F(FaultyLinkTest, TheLastFailureNamesTheGpus) {
  EXPECT_THAT(Probe({{"FAULT", "hang"}}),
              FailsWith("GPUs 0, 2 cannot exchange data, even without peer-to-peer access: the "
                        "test exchanges did not end within 0.5 s"));
}

TEST_F(FaultyLinkTest, KnownFaultsSkipTheFailedTries) {
  options_.workarounds = {.p2p_off = true, .cumem_host_off = true};
  ASSERT_OK_AND_ASSIGN(const ProbeReport report,
                       Probe({{"P2P_FAULT", "corrupt"}, {"CUMEM_FAULT", "error"}}));
  EXPECT_THAT(report.warnings, IsEmpty());
}

TEST_F(FaultyLinkTest, OtherFailuresAreNotTriedAgain) {
  EXPECT_THAT(Probe({{"CUMEM_FAULT", "no-card"}}), FailsWith("no such card"));
  // Once the ranks have waited for each other, the supervisor knows that all links have passed.
  EXPECT_THAT(Probe({{"CUMEM_FAULT", "late-crash"}, {"AWAITS_PEERS", ""}}), FailsWith("signal 6"));
  for (v1::RankPlan& rank : *plan_.mutable_ranks()) rank.set_gpu(-1);
  EXPECT_THAT(Probe({{"CUMEM_FAULT", "hang"}}), FailsWith("did not end within 0.5 s"));
}

TEST_F(FaultyLinkTest, ALoadThatMovesMayOutlastEveryTimeLimitAndHoldsTheOtherRanksBack) {
  options_.stall_limit = 2s;
  options_.step_limit = options_.serving_silence_limit = 500ms;
  ASSERT_OK_AND_ASSIGN(const ProbeReport report, Probe({{"FAULT", "slow"}, {"AWAITS_PEERS", ""}}));
  EXPECT_THAT(report.warnings, ElementsAre("waited for a peer"));
}

TEST_F(FaultyLinkTest, AHangCanBeCancelled) {
  setenv("FAULT", "hang", 1);
  int calls = 0;
  EXPECT_TRUE(absl::IsCancelled(ProbeRanks(plan_, options_, [&] { return ++calls > 5; }).status()));
}

TEST_F(FaultyLinkTest, ServingStartsAfterARetryAndWarns) {
  setenv("P2P_FAULT", "corrupt", 1);
  EngineOptions options = ReferenceEngine({.ranks = 2});
  for (v1::RankPlan& rank : *options.plan.mutable_ranks()) rank.set_gpu(0);
  options.workers = options_;
  std::vector<std::string> warnings;
  options.on_warning = [&](const std::string& text) { warnings.push_back(text); };
  EXPECT_OK(Engine::Start(options)->WaitUntilReady());
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("without peer-to-peer")));
}

}  // namespace
}  // namespace yoke::testing

// How workers start, fail and end.
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "absl/strings/str_cat.h"
#include "common/base/affinity.h"
#include "common/base/blocking_queue.h"
#include "coordinator/supervisor/launch.h"
#include "coordinator/supervisor/rank_server.h"
#include "tests/coordinator/engine/rig/engine_rig.h"
#include "tests/support/status_matchers.h"
#include "worker/rpc/coordinator_stream.h"

namespace yoke {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using ::testing::AllOf;
using testing::Client;
using ::testing::Contains;
using ::testing::ElementsAre;
using testing::FailsWith;
using ::testing::HasSubstr;
using ::testing::IsSubsetOf;
using ::testing::Key;
using ::testing::Not;
using ::testing::Pair;
using testing::ReferenceEngine;

// What follows `key` in a process's or a thread's status file.
std::string StatusField(const fs::path& folder, const std::string& key) {
  std::ifstream file(folder / "status");
  std::string word;
  while (file >> word && word != key) {
  }
  return file >> word ? word : "";
}

fs::path Proc(int pid) { return "/proc/" + std::to_string(pid); }

// Each test's sockets and scripts lie in a folder of its own.
class ProcessesTest : public ::testing::Test {
 protected:
  void SetUp() override {
    std::string folder = "/tmp/yoke-test-XXXXXX";
    ASSERT_NE(mkdtemp(folder.data()), nullptr);
    folder_ = folder;
    fs::create_directory(sockets());
    setenv("TMPDIR", sockets().c_str(), 1);
    options_ = ReferenceEngine({.ranks = 2, .context = 30000, .parallel = 1});
  }

  void TearDown() override {
    engine_.reset();
    EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1) << "a child is left";
    EXPECT_TRUE(fs::is_empty(sockets()));
    unsetenv("TMPDIR");
    fs::remove_all(folder_);
  }

  fs::path sockets() const { return folder_ / "sockets"; }

  absl::Status Start() {
    engine_ = Engine::Start(options_);
    return engine_->WaitUntilReady();
  }

  // The script gets the worker's arguments, of which the second is the rank.
  void ReplaceWorker(const std::string& script) {
    options_.workers.program = folder_ / "worker";
    std::ofstream(options_.workers.program) << "#!/bin/sh\n" << script << "\n";
    fs::permissions(options_.workers.program, fs::perms::owner_all);
  }

  int Pid(int rank) const { return engine_->status().ranks[rank].pid; }

  absl::Status AwaitFailure() const {
    for (int i = 0; i < 2000 && engine_->status().failure.ok(); ++i) {
      std::this_thread::sleep_for(10ms);
    }
    return engine_->status().failure;
  }

  fs::path folder_;
  EngineOptions options_;
  std::unique_ptr<Engine> engine_;
};

TEST_F(ProcessesTest, WorkersSitWhereThePlanSays) {
  bool was_refused = false;
  options_.on_warning = [&](const std::string& /*text*/) { was_refused = true; };
  ASSERT_OK(Start());
  EXPECT_TRUE(fs::is_empty(sockets())) << "the socket goes once all have connected";
  for (int rank = 0; rank < 2; ++rank) {
    const v1::RankPlan& planned = options_.plan.ranks(rank);
    EXPECT_EQ(getpgid(Pid(rank)), Pid(rank));
    EXPECT_EQ(StatusField(Proc(Pid(rank)), "Cpus_allowed_list:"), planned.cpus());
    for (const fs::path& task : fs::directory_iterator(Proc(Pid(rank)) / "task")) {
      const auto cpus = ParseCpuList(StatusField(task, "Cpus_allowed_list:"));
      EXPECT_THAT(cpus.value_or(std::vector<int>()), IsSubsetOf(*ParseCpuList(planned.cpus())));
    }
    std::string mapping;
    if (std::getline(std::ifstream(Proc(Pid(rank)) / "numa_maps"), mapping) && !was_refused &&
        planned.numa_node() >= 0) {
      EXPECT_THAT(mapping, HasSubstr(absl::StrCat("bind:", planned.numa_node())));
    }
  }
  engine_.reset();
}

TEST_F(ProcessesTest, ARefusedBindingWarnsOnceAndServes) {
  for (v1::RankPlan& rank : *options_.plan.mutable_ranks()) rank.set_numa_node(999);
  options_.plan.mutable_ranks(1)->set_cpus("8000");
  std::vector<std::string> warnings;
  options_.on_warning = [&](const std::string& text) { warnings.push_back(text); };
  ASSERT_OK(Start());
  EXPECT_EQ(Client(*engine_, {.prompt = {1}, .max_tokens = 3}).AwaitTokens().size(), 3);
  engine_.reset();
  std::ranges::sort(warnings);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("CPUs 8000"), HasSubstr("set_mempolicy failed")));
}

TEST_F(ProcessesTest, AKilledWorkerFailsEveryRequestAndEndsTheOthers) {
  ASSERT_OK(Start());
  const Client running(*engine_, {.prompt = {1}});
  const Client queued(*engine_, {.prompt = {2}});
  running.AwaitFirstUpdate();
  const int survivor = Pid(0);
  kill(Pid(1), SIGKILL);
  const auto names_the_cause = AllOf(FailsWith("rank 1"), FailsWith("killed by signal 9"));
  EXPECT_THAT(AwaitFailure(), names_the_cause);
  EXPECT_FALSE(fs::exists(Proc(survivor)));
  EXPECT_THAT(running.AwaitEnd().failure, names_the_cause);
  EXPECT_THAT(queued.AwaitEnd().failure, names_the_cause);
  EXPECT_THAT(engine_->Submit({.prompt = {1}}, nullptr), names_the_cause);
  EXPECT_EQ(engine_->status().state, EngineState::kFailed);
}

TEST_F(ProcessesTest, AFrozenWorkerIsNoticedEvenWhenIdle) {
  options_.workers.silence_limit = 3s;
  ASSERT_OK(Start());
  kill(Pid(1), SIGSTOP);
  EXPECT_THAT(AwaitFailure(), AllOf(FailsWith("rank 1"), FailsWith("no heartbeat for 3 s")));
}

TEST_F(ProcessesTest, OnlyWorkThatStandsStillTimesOut) {
  options_.workers.stall_limit = 2s;
  ASSERT_OK(Start());
  std::this_thread::sleep_for(2500ms);
  ASSERT_EQ(engine_->status().state, EngineState::kReady);
  kill(Pid(1), SIGSTOP);
  const Client client(*engine_, {.prompt = {1}});
  EXPECT_THAT(client.AwaitEnd().failure, FailsWith("no progress for 2 s, in step"));
}

TEST_F(ProcessesTest, AWorkersOwnErrorIsTheOneMessage) {
  // Rank 0 is sound, and is left waiting for rank 1.
  ReplaceWorker(absl::StrCat("[ \"$2\" = 0 ] || cd /\nexec '", YOKE_WORKER, "' \"$@\""));
  EXPECT_THAT(Start(), AllOf(FailsWith("rank 1"), FailsWith("qwen3moe.gguf")));
}

TEST_F(ProcessesTest, AWorkerThatCannotStartIsNamed) {
  options_.workers.program = folder_ / "absent";
  EXPECT_THAT(Start(), FailsWith("cannot start " + options_.workers.program));
  ReplaceWorker("[ \"$2\" = 1 ] || exit 7\nexec sleep 100");
  EXPECT_THAT(Start(), AllOf(FailsWith("rank 0"), FailsWith("exited with status 7")));
}

TEST_F(ProcessesTest, StoppingWhileLoadingEndsWorkersAndRequests) {
  ReplaceWorker("exec sleep 100");
  engine_ = Engine::Start(options_);
  const Client client(*engine_, {.prompt = {1}});
  engine_->Stop();
  EXPECT_TRUE(absl::IsCancelled(engine_->WaitUntilReady()));
  EXPECT_THAT(client.AwaitEnd().failure, FailsWith("stopping"));
}

TEST_F(ProcessesTest, ATemporaryFolderThatCannotHoldASocketIsPassedOver) {
  const fs::path deep = folder_ / std::string(120, 'x');
  fs::create_directory(deep);
  setenv("TMPDIR", deep.c_str(), 1);
  EXPECT_OK(Start());
}

TEST_F(ProcessesTest, WorkersDieWithTheCoordinator) {
  ASSERT_OK_AND_ASSIGN(auto coordinator,
                       ChildProcess::Start({.arguments = {DOOMED_COORDINATOR, folder_ / "pids"},
                                            .shared_fd = STDERR_FILENO}));
  coordinator->AwaitExit(60s);
  ASSERT_THAT(coordinator->Poll().value_or("running"), HasSubstr("signal 9"));
  std::ifstream file(folder_ / "pids");
  const std::vector<int> pids(std::istream_iterator<int>(file), {});
  ASSERT_EQ(pids.size(), 2);
  for (const int pid : pids) {
    const auto is_gone = [&] {
      const std::string state = StatusField(Proc(pid), "State:");
      return state.empty() || state == "Z";
    };
    for (int i = 0; i < 500 && !is_gone(); ++i) std::this_thread::sleep_for(10ms);
    EXPECT_TRUE(is_gone());
  }
}

TEST_F(ProcessesTest, AWorkerWhoseCoordinatorDiedEarlyRemovesTheSocket) {
  const fs::path socket = sockets() / "yoke-dead" / "ranks";
  fs::create_directory(socket.parent_path());
  ASSERT_EQ(mknod(socket.c_str(), S_IFSOCK | S_IRWXU, 0), 0);
  Launch launch = WorkerLaunch(YOKE_WORKER, "unix:" + socket.string(), options_.plan, 0);
  launch.shared_fd = STDERR_FILENO;
  ASSERT_OK_AND_ASSIGN(const auto worker, ChildProcess::Start(launch));
  worker->AwaitExit(20s);
  EXPECT_EQ(worker->Poll(), "exited with status 1");
  EXPECT_TRUE(fs::is_empty(sockets()));
}

TEST_F(ProcessesTest, StreamsCarryMessagesBeyondGrpcsUsualLimit) {
  BlockingQueue<internal::WorkerMessage> received;
  ASSERT_OK_AND_ASSIGN(const auto server,
                       RankServer::Start({0, 1}, [&](int /*rank*/, auto message) {
                         if (message && message->has_report()) received.Push(*std::move(message));
                       }));
  EXPECT_EQ(fs::directory_iterator(sockets())->status().permissions(), fs::perms::owner_all);
  const auto command = std::make_shared<internal::Command>();
  for (int slot = 0; slot < 16; ++slot) {
    command->mutable_step()->add_admissions()->mutable_tokens()->Resize(262144, 150000);
  }
  server->Send(0, command);
  const auto stream = CoordinatorStream::Open(server->address(), 0);
  EXPECT_EQ(stream->Read().value_or(internal::Command()).ByteSizeLong(), command->ByteSizeLong());

  internal::WorkerMessage report;
  report.mutable_report()->add_outputs()->mutable_top_logprobs()->Resize(2'000'000, 1);
  stream->Write(report);
  EXPECT_EQ(received.PopWithin(20s).value_or(internal::WorkerMessage()).ByteSizeLong(),
            report.ByteSizeLong());
  server->Close();
  EXPECT_FALSE(stream->Read());
}

TEST(LaunchTest, GpuRanksGetTheirCardsByUuid) {
  v1::Plan plan;
  for (const char* uuid : {"GPU-a", "GPU-b"}) {
    v1::RankPlan& rank = *plan.add_ranks();
    rank.set_gpu_uuid(uuid);
    rank.set_cpus("4-7");
    rank.set_numa_node(2);
  }
  const Launch apart = WorkerLaunch("worker", "unix:/s", plan, 1);
  EXPECT_THAT(apart.arguments, ElementsAre("worker", "unix:/s", "1", "4-7", "2"));
  EXPECT_THAT(apart.environment, AllOf(Contains(Pair("CUDA_VISIBLE_DEVICES", "GPU-b,GPU-a")),
                                       Not(Contains(Key("NCCL_HOSTID")))));

  plan.mutable_ranks(1)->set_gpu_uuid("GPU-a");
  EXPECT_THAT(WorkerLaunch("worker", "unix:/s", plan, 1).environment,
              ElementsAre(Pair("CUDA_VISIBLE_DEVICES", "GPU-a"), Pair("NCCL_HOSTID", "yoke-rank-1"),
                          Pair("NCCL_IB_DISABLE", "1"), Pair("NCCL_SOCKET_IFNAME", "lo")));

  plan.mutable_ranks(1)->set_gpu_uuid("GPU-b");
  plan.mutable_ranks(1)->set_host(1);
  EXPECT_THAT(WorkerLaunch("worker", "unix:/s", plan, 1, {"eth1", "192.0.2.2"}).environment,
              ElementsAre(Pair("CUDA_VISIBLE_DEVICES", "GPU-b"), Pair("NCCL_HOSTID", "yoke-host-1"),
                          Pair("NCCL_IB_DISABLE", "1"), Pair("NCCL_SOCKET_FAMILY", "AF_INET"),
                          Pair("NCCL_SOCKET_IFNAME", "=eth1")));
}

}  // namespace
}  // namespace yoke

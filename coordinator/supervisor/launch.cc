#include "coordinator/supervisor/launch.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/affinity.h"

namespace yoke {
namespace {

std::map<std::string, std::string> GpuEnvironment(const v1::Plan& plan, int rank,
                                                  const NetworkInterface& network) {
  // The rank's own GPU is first, so a thread that never chose a device opens no other. NCCL needs
  // to see the rest of the host's to reach them directly.
  const v1::RankPlan& own = plan.ranks(rank);
  std::vector<std::string> uuids = {own.gpu_uuid()};
  bool shares_gpus = false;
  for (const v1::RankPlan& other : plan.ranks()) {
    shares_gpus |= std::ranges::count(plan.ranks(), other.gpu_uuid(), &v1::RankPlan::gpu_uuid) > 1;
    if (other.host() == own.host() && std::ranges::count(uuids, other.gpu_uuid()) == 0) {
      uuids.push_back(other.gpu_uuid());
    }
  }
  std::map<std::string, std::string> environment = {
      {"CUDA_VISIBLE_DEVICES", absl::StrJoin(uuids, ",")}};

  // NCCL's traffic is not encrypted, so it listens on no network but the cluster's, if there is
  // one.
  for (const auto& [name, value] :
       {std::pair{"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_IB_DISABLE", "1"}}) {
    if (shares_gpus || std::getenv(name) == nullptr) environment[name] = value;
  }
  if (!network.name.empty()) {
    environment["NCCL_SOCKET_IFNAME"] = "=" + network.name;  // Without the sign it is a prefix.
    environment["NCCL_SOCKET_FAMILY"] = network.is_ipv6() ? "AF_INET6" : "AF_INET";
    // NCCL would take two containers with one hostname for a machine with one /dev/shm.
    environment["NCCL_HOSTID"] = absl::StrCat("yoke-host-", own.host());
  }
  // NCCL refuses two ranks on one GPU, unless it takes them for two machines.
  if (shares_gpus) environment["NCCL_HOSTID"] = absl::StrCat("yoke-rank-", rank);
  return environment;
}

// A failure costs only a little speed, and threads may end meanwhile.
void MoveAllThreads(const std::vector<int>& cpus) {
  std::error_code ignored;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
    if (int id = 0; absl::SimpleAtoi(task.path().filename().string(), &id)) {
      SetAllowedCpus(cpus, id).IgnoreError();
    }
  }
}

}  // namespace

absl::StatusOr<std::string> FindWorkerProgram() {
  std::error_code error;
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe", error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot read /proc/self/exe");
  return (self.parent_path() / "yoke-worker").string();
}

Launch WorkerLaunch(const std::string& program, const std::string& address, const v1::Plan& plan,
                    int rank, const NetworkInterface& network) {
  const v1::RankPlan& own = plan.ranks(rank);
  Launch launch{.arguments = {program, address, std::to_string(rank), own.cpus(),
                              std::to_string(own.numa_node())}};
  if (own.gpu() >= 0) launch.environment = GpuEnvironment(plan, rank, network);
  return launch;
}

std::vector<int> CpusWithoutRanks(const v1::Plan& plan) {
  std::vector<int> free = AllowedCpus();
  for (const v1::RankPlan& rank : plan.ranks()) {
    for (const int cpu : ParseCpuList(rank.cpus()).value_or(std::vector<int>())) {
      std::erase(free, cpu);
    }
  }
  return free;
}

CoreCourtesy::CoreCourtesy(const v1::Plan& plan) {
  const std::vector<int> free = CpusWithoutRanks(plan);
  // On one hardware thread, tokenizing a long prompt would hold up the next step.
  if (free.size() < 2) return;
  cpus_before_ = AllowedCpus();
  MoveAllThreads(free);
}

CoreCourtesy::~CoreCourtesy() {
  if (!cpus_before_.empty()) MoveAllThreads(cpus_before_);
}

}  // namespace yoke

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

std::map<std::string, std::string> GpuEnvironment(const v1::Plan& plan, int rank) {
  // The rank's own GPU is first, so a thread that never chose a device opens no other. NCCL needs
  // to see the rest to reach them directly.
  std::vector<std::string> uuids = {plan.ranks(rank).gpu_uuid()};
  for (const v1::RankPlan& other : plan.ranks()) {
    if (std::ranges::count(uuids, other.gpu_uuid()) == 0) uuids.push_back(other.gpu_uuid());
  }
  std::map<std::string, std::string> environment = {
      {"CUDA_VISIBLE_DEVICES", absl::StrJoin(uuids, ",")}};

  // All ranks are on this machine, so NCCL has no reason to listen on a network.
  const bool shares_gpus = std::ssize(uuids) < plan.ranks_size();
  for (const auto& [name, value] :
       {std::pair{"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_IB_DISABLE", "1"}}) {
    if (shares_gpus || std::getenv(name) == nullptr) environment[name] = value;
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
                    int rank) {
  const v1::RankPlan& own = plan.ranks(rank);
  Launch launch{.arguments = {program, address, std::to_string(rank), own.cpus(),
                              std::to_string(own.numa_node())}};
  if (own.gpu() >= 0) launch.environment = GpuEnvironment(plan, rank);
  return launch;
}

CoreCourtesy::CoreCourtesy(const v1::Plan& plan) {
  std::vector<int> free = AllowedCpus();
  for (const v1::RankPlan& rank : plan.ranks()) {
    for (const int cpu : ParseCpuList(rank.cpus()).value_or(std::vector<int>())) {
      std::erase(free, cpu);
    }
  }
  // On one hardware thread, tokenizing a long prompt would hold up the next step.
  if (free.size() < 2) return;
  cpus_before_ = AllowedCpus();
  MoveAllThreads(free);
}

CoreCourtesy::~CoreCourtesy() {
  if (!cpus_before_.empty()) MoveAllThreads(cpus_before_);
}

}  // namespace yoke

#include "coordinator/supervisor/link_trial.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace yoke {
namespace {

struct Workaround {
  bool LinkWorkarounds::* flag;
  const char* variable;
  const char* value;
  const char* effect;

  bool IsIn(const LinkWorkarounds& workarounds) const {
    const char* given = std::getenv(variable);
    return workarounds.*flag || (given != nullptr && std::string_view(given) == value);
  }
};

constexpr Workaround kP2pOff = {
    &LinkWorkarounds::p2p_off, "NCCL_P2P_DISABLE", "1",
    "without peer-to-peer access, which is slower. To mend it, turn off ACS in the firmware and "
    "boot with iommu=pt or without the IOMMU"};
constexpr Workaround kCuMemHostOff = {
    &LinkWorkarounds::cumem_host_off, "NCCL_CUMEM_HOST_ENABLE", "0",
    "with NCCL's host buffers in /dev/shm, since some drivers cannot allocate them"};

}  // namespace

LinkTrial::LinkTrial(const v1::Plan& plan, const WorkerOptions& options)
    : has_hosts_(plan.hosts_size() > 1),
      workarounds_(options.workarounds),
      limit_(options.link_limit),
      stages_(plan.ranks_size()) {
  for (const v1::RankPlan& rank : plan.ranks()) {
    if (rank.gpu() >= 0) absl::StrAppend(&gpus_, gpus_.empty() ? "" : ", ", rank.gpu());
  }
}

std::map<std::string, std::string> LinkTrial::Environment() const {
  std::map<std::string, std::string> environment;
  for (const Workaround& each : {kP2pOff, kCuMemHostOff}) {
    if (workarounds_.*each.flag) environment[each.variable] = each.value;
  }
  return environment;
}

void LinkTrial::Note(int rank, const internal::LinkTest& test) {
  if (is_testing(rank) && !test.passed()) waited_ = {};
  stages_[rank] = test.passed() ? Stage::kPassed : Stage::kTesting;
  has_peer_access_ = has_peer_access_ || test.has_peer_access();
}

absl::Status LinkTrial::Wait(Duration elapsed) {
  if (std::ranges::min(stages_) != Stage::kTesting) return absl::OkStatus();
  waited_ += elapsed;
  if (waited_ <= limit_) return absl::OkStatus();
  return absl::DeadlineExceededError(absl::StrFormat(
      "the test exchanges did not end within %g s", std::chrono::duration<double>(limit_).count()));
}

void LinkTrial::Restart() {
  waited_ = {};
  std::ranges::fill(stages_, Stage::kOpeningDevice);
}

absl::StatusOr<std::string> LinkTrial::Retry(const absl::Status& cause) {
  const char* hint =
      has_hosts_ ? "; the hosts must reach each other on all TCP ports of the cluster's network"
                 : "";
  if (gpus_.empty()) return absl::Status(cause.code(), absl::StrCat(cause.message(), hint));
  std::vector<Workaround> untried = {kCuMemHostOff};
  if (has_peer_access_) {
    const bool is_likelier = absl::IsDeadlineExceeded(cause) || absl::IsDataLoss(cause);
    untried.insert(is_likelier ? untried.begin() : untried.end(), kP2pOff);
  }
  std::erase_if(untried, [this](const Workaround& each) { return each.IsIn(workarounds_); });
  if (untried.empty()) {
    return absl::Status(
        cause.code(),
        absl::StrFormat(
            "GPUs %s cannot exchange data%s: %s%s. NCCL_DEBUG=INFO shows more; --devices "
            "chooses other GPUs, or a single one",
            gpus_, has_peer_access_ ? ", even without peer-to-peer access" : "", cause.message(),
            hint));
  }
  const Workaround& next = untried.front();
  workarounds_.*next.flag = true;
  Restart();
  return absl::StrFormat(
      "the links between GPUs %s failed their test (%s), so Yoke tries again %s; to skip the "
      "failed try, set %s=%s",
      gpus_, cause.message(), next.effect, next.variable, next.value);
}

}  // namespace yoke

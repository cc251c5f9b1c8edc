#include "coordinator/supervisor/link_trial.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace yoke {
namespace {

constexpr const char* kPeerRemedy =
    "To mend peer-to-peer access, turn off ACS in the firmware and boot with iommu=pt or without "
    "the IOMMU; to skip the failed try, set NCCL_P2P_DISABLE=1";

bool UserTurnedP2pOff() {
  const char* value = std::getenv("NCCL_P2P_DISABLE");
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace

LinkTrial::LinkTrial(const v1::Plan& plan, const WorkerOptions& options)
    : p2p_off_(options.p2p_off), limit_(options.link_limit), stages_(plan.ranks_size()) {
  for (const v1::RankPlan& rank : plan.ranks()) {
    if (rank.gpu() >= 0) absl::StrAppend(&gpus_, gpus_.empty() ? "" : ", ", rank.gpu());
  }
}

absl::Status LinkTrial::Wait(Duration elapsed) {
  if (std::ranges::min(stages_) != Stage::kTesting) return absl::OkStatus();
  waited_ += elapsed;
  if (waited_ <= limit_) return absl::OkStatus();
  return absl::DeadlineExceededError(absl::StrFormat(
      "the test exchanges did not end within %g s", std::chrono::duration<double>(limit_).count()));
}

absl::StatusOr<std::string> LinkTrial::Retry(const absl::Status& cause) {
  if (gpus_.empty()) return cause;
  if (p2p_off_ || UserTurnedP2pOff()) {
    return absl::Status(
        cause.code(),
        absl::StrFormat("GPUs %s cannot exchange data, even without peer-to-peer access: %s. "
                        "NCCL_DEBUG=INFO shows more; --devices chooses other GPUs, or a single one",
                        gpus_, cause.message()));
  }
  p2p_off_ = true;
  waited_ = {};
  std::ranges::fill(stages_, Stage::kOpeningDevice);
  return absl::StrFormat(
      "the links between GPUs %s failed their test (%s), so Yoke tries again without peer-to-peer "
      "access, which is slower. %s",
      gpus_, cause.message(), kPeerRemedy);
}

}  // namespace yoke

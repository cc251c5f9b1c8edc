#include "coordinator/scheduler/expert_traffic.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/arithmetic.h"

namespace yoke {

void AddTraffic(const v1::ExpertTraffic& more, v1::ExpertTraffic& sum) {
  sum.set_vram_bytes(sum.vram_bytes() + more.vram_bytes());
  sum.set_hot_bytes(sum.hot_bytes() + more.hot_bytes());
  sum.set_cold_bytes(sum.cold_bytes() + more.cold_bytes());
  sum.set_file_bytes(sum.file_bytes() + more.file_bytes());
  sum.set_pcie_bytes(sum.pcie_bytes() + more.pcie_bytes());
}

double HitRate(const v1::ExpertTraffic& traffic) {
  const int64_t all =
      traffic.vram_bytes() + traffic.hot_bytes() + traffic.cold_bytes() + traffic.file_bytes();
  return all == 0 ? 0 : static_cast<double>(traffic.vram_bytes()) / static_cast<double>(all);
}

std::string DescribeTraffic(const v1::ExpertTraffic& traffic) {
  const auto mib = [](int64_t bytes) { return DivideUp(bytes, kMib); };
  return absl::StrFormat(
      "hit rate %.1f%%; MiB of experts: %d in VRAM, %d hot, %d cold, %d in the file, %d over PCIe",
      100 * HitRate(traffic), mib(traffic.vram_bytes()), mib(traffic.hot_bytes()),
      mib(traffic.cold_bytes()), mib(traffic.file_bytes()), mib(traffic.pcie_bytes()));
}

std::string PathName(v1::PromptPath path) {
  return absl::AsciiStrToLower(absl::StripPrefix(v1::PromptPath_Name(path), "PROMPT_PATH_"));
}

std::string DescribePath(v1::PromptPath path, int chunk_rows) {
  if (path == v1::PROMPT_PATH_UNSPECIFIED) return "";
  return absl::StrFormat(" by the %s path in chunks of %d", PathName(path), chunk_rows);
}

}  // namespace yoke

#include "common/base/affinity.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace yoke {
namespace {

// The most that Linux can be built for. One cpu_set_t holds only 1024.
constexpr int kMaxCpus = 8192;
using CpuMask = std::array<cpu_set_t, kMaxCpus / CPU_SETSIZE>;

}  // namespace

std::string FormatCpuList(std::vector<int> cpus) {
  std::ranges::sort(cpus);
  std::string text;
  for (size_t first = 0; first < cpus.size();) {
    size_t last = first;
    while (last + 1 < cpus.size() && cpus[last + 1] <= cpus[last] + 1) ++last;
    absl::StrAppend(&text, text.empty() ? "" : ",", cpus[first]);
    if (cpus[last] > cpus[first]) absl::StrAppend(&text, "-", cpus[last]);
    first = last + 1;
  }
  return text;
}

absl::StatusOr<std::vector<int>> ParseCpuList(const std::string& text) {
  std::set<int> cpus;
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    const std::vector<absl::string_view> ends = absl::StrSplit(item, '-');
    int first = 0;
    int last = 0;
    if (ends.size() > 2 || !absl::SimpleAtoi(ends.front(), &first) ||
        !absl::SimpleAtoi(ends.back(), &last) || first > last || last >= kMaxCpus) {
      return absl::InvalidArgumentError(
          absl::StrCat("\"", text, "\" is not a list of CPUs, such as 0-7,16"));
    }
    for (int cpu = first; cpu <= last; ++cpu) cpus.insert(cpu);
  }
  return std::vector<int>(cpus.begin(), cpus.end());
}

std::vector<int> AllowedCpus() {
  CpuMask mask{};
  std::vector<int> cpus;
  if (sched_getaffinity(0, sizeof(mask), mask.data()) != 0) return cpus;
  for (int cpu = 0; cpu < kMaxCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(mask), mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

absl::Status SetAllowedCpus(const std::vector<int>& cpus, int thread_id) {
  CpuMask mask{};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof(mask), mask.data());
  if (sched_setaffinity(thread_id, sizeof(mask), mask.data()) == 0) return absl::OkStatus();
  const int error = errno;
  return absl::ErrnoToStatus(error, "cannot run on CPUs " + FormatCpuList(cpus));
}

}  // namespace yoke

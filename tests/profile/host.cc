// Gives a program the profile's host before main starts: eight cores, and nothing above AVX2.
#include <hwy/targets.h>

#include <fstream>
#include <set>

#include "absl/strings/str_format.h"
#include "common/base/affinity.h"

namespace yoke::profile {
namespace {

constexpr size_t kCores = 8;

// The same for the hardware threads of one core.
std::string CoreOf(int cpu) {
  std::string siblings = std::to_string(cpu);
  std::ifstream(
      absl::StrFormat("/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu)) >>
      siblings;
  return siblings;
}

bool ImitateHost() {
  hwy::DisableTargets(HWY_AVX2 - 1);  // Better targets have lower bits.
  std::set<std::string> cores;
  std::vector<int> cpus;
  for (const int cpu : AllowedCpus()) {
    const std::string core = CoreOf(cpu);
    if (cores.size() < kCores) cores.insert(core);
    if (cores.contains(core)) cpus.push_back(cpu);
  }
  YOKE_CHECK(SetAllowedCpus(cpus).ok());
  return true;
}

[[maybe_unused]] const bool kImitatesHost = ImitateHost();

}  // namespace
}  // namespace yoke::profile

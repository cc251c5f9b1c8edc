#include "coordinator/topology/system_files.h"

#include <algorithm>
#include <fstream>
#include <iterator>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/arithmetic.h"

namespace yoke {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr int64_t kKib = 1024;

Words ReadWords(const fs::path& path) {
  std::ifstream file(path);
  return {std::istream_iterator<std::string>(file), {}};
}

std::optional<int64_t> NumberAt(const Words& words, size_t index) {
  int64_t number = 0;
  if (index >= words.size() || !absl::SimpleAtoi(words[index], &number)) return std::nullopt;
  return number;
}

std::optional<int64_t> NumberAfter(const Words& words, const std::string& key) {
  return NumberAt(words, std::ranges::find(words, key) - words.begin() + 1);
}

std::optional<int64_t> ReadNumber(const fs::path& path) { return NumberAt(ReadWords(path), 0); }

template <typename T>
void Lower(std::optional<T>& least, T value) {
  least = std::min(least.value_or(value), value);
}

// The folders of this process's cgroups and their ancestors, in version 2 and under version 1's
// `controller`. A container may show only the topmost.
std::vector<fs::path> CgroupFolders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const Words fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const Words controllers = absl::StrSplit(fields[1], ',');
    if (!fields[1].empty() && std::ranges::count(controllers, controller) == 0) continue;
    folders.push_back(root / "sys/fs/cgroup" / (fields[1].empty() ? "" : controller));
    for (const fs::path& part : fs::path(fields[2]).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

struct MemoryFiles {
  const char* limit;
  const char* usage;
  std::string stat_prefix;
};

std::optional<int64_t> CgroupFreeBytes(const fs::path& folder, const MemoryFiles& files) {
  const std::optional<int64_t> limit = ReadNumber(folder / files.limit);
  if (!limit) return std::nullopt;
  const Words stat = ReadWords(folder / "memory.stat");
  const int64_t cache = NumberAfter(stat, files.stat_prefix + "active_file").value_or(0) +
                        NumberAfter(stat, files.stat_prefix + "inactive_file").value_or(0);
  const int64_t used = ReadNumber(folder / files.usage).value_or(0) - cache;
  return *limit - std::min(*limit, std::max<int64_t>(used, 0));
}

}  // namespace

std::optional<int64_t> NodeFreeBytes(const fs::path& root, int node) {
  const Words words =
      ReadWords(root / "sys/devices/system/node" / ("node" + std::to_string(node)) / "meminfo");
  std::optional<int64_t> kib = NumberAfter(words, "MemFree:");
  if (!kib) return std::nullopt;
  for (const char* key : {"Active(file):", "Inactive(file):", "SReclaimable:"}) {
    *kib += NumberAfter(words, key).value_or(0);
  }
  return *kib * kKib;
}

std::optional<int64_t> ProcessFreeBytes(const fs::path& root) {
  std::optional<int64_t> least = NumberAfter(ReadWords(root / "proc/meminfo"), "MemAvailable:");
  if (least) *least *= kKib;
  const MemoryFiles limits[] = {{"memory.max", "memory.current", ""},
                                {"memory.high", "memory.current", ""},
                                {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}};
  for (const fs::path& folder : CgroupFolders(root, "memory")) {
    for (const MemoryFiles& files : limits) {
      if (const auto free = CgroupFreeBytes(folder, files)) Lower(least, *free);
    }
  }
  return least;
}

std::optional<int64_t> AnonymousBytes(const fs::path& root, int pid) {
  const auto kib =
      NumberAfter(ReadWords(root / "proc" / std::to_string(pid) / "status"), "RssAnon:");
  return kib ? std::optional(*kib * kKib) : std::nullopt;
}

std::optional<int> CpuQuota(const fs::path& root) {
  std::optional<int> least;
  const auto consider = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (!quota || !period || *quota <= 0 || *period <= 0) return;
    Lower(least, static_cast<int>(DivideUp(*quota, *period)));
  };
  for (const fs::path& folder : CgroupFolders(root, "cpu")) {
    const Words max = ReadWords(folder / "cpu.max");
    consider(NumberAt(max, 0), NumberAt(max, 1));
    consider(ReadNumber(folder / "cpu.cfs_quota_us"), ReadNumber(folder / "cpu.cfs_period_us"));
  }
  return least;
}

bool IsNumaBalancing(const fs::path& root) {
  return ReadNumber(root / "proc/sys/kernel/numa_balancing").value_or(0) != 0;
}

std::string MemoryPolicy(const fs::path& root) {
  std::string address;
  std::string policy;
  std::ifstream(root / "proc/self/numa_maps") >> address >> policy;
  return policy == "default" || policy == "local" ? "" : policy;
}

std::vector<std::string> NvidiaCardAddresses(const fs::path& root) {
  std::vector<std::string> addresses;
  std::error_code ignored;
  for (const fs::path& device : fs::directory_iterator(root / "sys/bus/pci/devices", ignored)) {
    // Class 3 is a display controller. NVIDIA also makes sound functions, bridges and switches.
    const Words device_class = ReadWords(device / "class");
    if (ReadWords(device / "vendor") == Words{"0x10de"} && !device_class.empty() &&
        device_class[0].starts_with("0x03")) {
      addresses.push_back(device.filename());
    }
  }
  std::ranges::sort(addresses);
  return addresses;
}

int PciDeviceNode(const fs::path& root, const std::string& address) {
  return static_cast<int>(
      ReadNumber(root / "sys/bus/pci/devices" / address / "numa_node").value_or(-1));
}

}  // namespace yoke

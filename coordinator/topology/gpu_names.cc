#include "coordinator/topology/gpu_names.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace yoke {

std::vector<std::string> SplitGpuNames(const std::string& list) {
  std::vector<std::string> names = absl::StrSplit(list, ',');
  for (std::string& name : names) absl::StripAsciiWhitespace(&name);
  return names;
}

bool NamesGpu(const std::string& name, const v1::Gpu& gpu) {
  if (int index = 0; absl::SimpleAtoi(name, &index)) return index == gpu.index();
  return absl::StartsWithIgnoreCase(name, "GPU-") && absl::StartsWithIgnoreCase(gpu.uuid(), name);
}

}  // namespace yoke

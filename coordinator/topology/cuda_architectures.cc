#include "coordinator/topology/cuda_architectures.h"

#include <algorithm>
#include <charconv>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace yoke {
namespace {

// The kernels need Volta's tensor cores, and CUDA 13 begins with Turing.
constexpr int kVolta = 70;
constexpr int kTuring = 75;

// Machine code runs on later cards of its own generation, and PTX on all later cards. The suffix
// "a" ties both to one card, and "f" to one generation.
bool RunsOn(const std::string& architecture, int capability) {
  int target = 0;
  const std::string suffix =
      std::from_chars(architecture.data(), architecture.data() + architecture.size(), target).ptr;
  if (target == 0) return capability >= kVolta;  // "native" or "all", which only nvcc can expand.
  if (suffix.starts_with('a')) return capability == target;
  const bool any_generation = !suffix.starts_with('f') && !suffix.ends_with("-real");
  return capability >= target && (any_generation || capability / 10 == target / 10);
}

}  // namespace

absl::Status CheckCompiledFor(const std::string& architectures, const v1::Gpu& gpu) {
  const int capability = gpu.compute_capability();
  const std::vector<std::string> targets = absl::StrSplit(architectures, ',');
  if (std::ranges::any_of(targets, [&](const auto& each) { return RunsOn(each, capability); })) {
    return absl::OkStatus();
  }
  const std::string objection =
      capability < kVolta
          ? "Yoke needs 7.0 (Volta) or later"
          : absl::StrFormat("this build is for %s (build%s with -DCMAKE_CUDA_ARCHITECTURES=%d)",
                            architectures, capability < kTuring ? " with CUDA 12 and" : "",
                            capability);
  return absl::FailedPreconditionError(absl::StrFormat("(%s) has compute capability %d.%d, but %s",
                                                       gpu.name(), capability / 10, capability % 10,
                                                       objection));
}

}  // namespace yoke

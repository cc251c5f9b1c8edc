#include "coordinator/plan/advice.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "coordinator/plan/fitting.h"
#include "coordinator/plan/gpu_sets.h"
#include "coordinator/plan/placement.h"

namespace yoke {
namespace {

// For advice that holds only if an option, which may have been given, is dropped.
std::string Unless(std::optional<int> given, const char* name) {
  return given ? absl::StrCat(" and no ", name) : "";
}

}  // namespace

std::string AdviseOnFitting(const PlanInputs& inputs, const v1::Plan& placed) {
  const PlanOptions& options = inputs.options;
  std::vector<std::string> remedies;
  const auto fits_with = [&](auto option, auto value) {
    PlanInputs changed = inputs;
    changed.options.*option = value;
    return FitModel(changed, placed).ok();
  };
  // Bisects for the value nearest to the given one that fits, if `far` does.
  const auto try_nearest = [&]<typename T>(const char* name, std::optional<T> PlanOptions::* option,
                                           T far) {
    if (!(options.*option) || !fits_with(option, far)) return;
    for (T refused = *(options.*option); std::abs(far - refused) > 1;) {
      const T middle = (far + refused) / 2;
      (fits_with(option, middle) ? far : refused) = middle;
    }
    remedies.push_back(absl::StrCat(name, " ", far));
  };
  try_nearest("--context", &PlanOptions::context, 1);
  if (fits_with(&PlanOptions::parallel, 1)) remedies.emplace_back("--parallel 1");
  try_nearest("--vram-mib", &PlanOptions::vram_mib, kMaxMib);
  try_nearest("--ram-mib", &PlanOptions::ram_mib, kMaxMib);
  try_nearest("--conversation-cache-mib", &PlanOptions::conversation_cache_mib, int64_t{0});
  if (fits_with(&PlanOptions::split, "auto")) remedies.emplace_back("--split auto");
  if (fits_with(&PlanOptions::image_tokens, 0)) remedies.emplace_back("--mmproj off");

  const GpuList usable = ChooseGpus(inputs.topology).usable;
  for (int count = 1; count <= std::min<int64_t>(std::ssize(usable), kMaxRanks); ++count) {
    const v1::Plan other = PlaceGpuRanks(inputs.topology, RoomiestSet(usable, count));
    if (!FitModel(inputs, other).ok()) continue;
    const std::string option = options.devices.empty()
                                   ? absl::StrCat("--ranks ", count)
                                   : "--devices " + absl::StrJoin(GpuIndices(other), ",") +
                                         Unless(options.ranks, "--ranks");
    remedies.push_back(option + Unless(options.subset, "--subset"));
    break;
  }
  if (FitModel(inputs, PlaceCpuRanks(inputs.topology, options.ranks.value_or(1))).ok()) {
    remedies.push_back("--devices cpu" + Unless(options.subset, "--subset"));
  }
  if (!remedies.empty()) return "It would fit with " + absl::StrJoin(remedies, ", or with ");
  if (FitModel({inputs.topology, inputs.model}, placed).ok()) {
    return "It would fit without --split and the options that set sizes";
  }
  return "No one option would make it fit: free some memory, or use a smaller quantisation";
}

}  // namespace yoke

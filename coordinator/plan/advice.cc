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

class Adviser {
 public:
  Adviser(const PlanInputs& inputs, const v1::Plan& placed)
      : inputs_(inputs), options_(inputs.options), placed_(placed) {}

  std::string Advice() && {
    if (options_.context) TryNearest("--context", &PlanOptions::context, 1);
    if (FitsWith(&PlanOptions::parallel, 1)) remedies_.emplace_back("--parallel 1");
    if (options_.vram_mib) TryNearest("--vram-mib", &PlanOptions::vram_mib, kMaxMib);
    if (options_.ram_mib) TryNearest("--ram-mib", &PlanOptions::ram_mib, kMaxMib);
    if (options_.conversation_cache_mib) {
      TryNearest("--conversation-cache-mib", &PlanOptions::conversation_cache_mib, int64_t{0});
    }
    if (FitsWith(&PlanOptions::split, "auto")) remedies_.emplace_back("--split auto");
    if (inputs_.model.vision && FitsWith(&PlanOptions::image_tokens, 0)) {
      remedies_.emplace_back("--mmproj off");
    }
    TryOtherGpus();
    if (FitsOn(PlaceCpuRanks(inputs_.topology, options_.ranks.value_or(1)))) {
      remedies_.push_back("--devices cpu" + Unless(options_.subset, "--subset"));
    }
    if (!remedies_.empty()) return "It would fit with " + absl::StrJoin(remedies_, ", or with ");
    if (FitModel({inputs_.topology, inputs_.model}, placed_).ok()) {
      return "It would fit without --split and the options that set sizes";
    }
    return "No one option would make it fit: free some memory, or use a smaller quantisation";
  }

 private:
  bool FitsOn(const v1::Plan& placed) const { return FitModel(inputs_, placed).ok(); }

  template <typename Option, typename Value>
  bool FitsWith(Option PlanOptions::* option, Value value) const {
    PlanInputs changed = inputs_;
    changed.options.*option = value;
    return FitModel(changed, placed_).ok();
  }

  // The value nearest to the given one that fits, if `far` does.
  template <typename T>
  void TryNearest(const char* name, std::optional<T> PlanOptions::* option, T far) {
    if (!FitsWith(option, far)) return;
    for (T refused = *(options_.*option); std::abs(far - refused) > 1;) {
      const T middle = (far + refused) / 2;
      (FitsWith(option, middle) ? far : refused) = middle;
    }
    remedies_.push_back(absl::StrCat(name, " ", far));
  }

  void TryOtherGpus() {
    const GpuList usable = ChooseGpus(inputs_.topology).usable;
    for (int count = 1; count <= std::min<int64_t>(std::ssize(usable), kMaxRanks); ++count) {
      const v1::Plan placed = PlaceGpuRanks(inputs_.topology, RoomiestSet(usable, count));
      if (!FitsOn(placed)) continue;
      const std::string option = options_.devices.empty()
                                     ? absl::StrCat("--ranks ", count)
                                     : "--devices " + absl::StrJoin(GpuIndices(placed), ",") +
                                           Unless(options_.ranks, "--ranks");
      remedies_.push_back(option + Unless(options_.subset, "--subset"));
      return;
    }
  }

  const PlanInputs& inputs_;
  const PlanOptions& options_;
  const v1::Plan& placed_;
  std::vector<std::string> remedies_;
};

}  // namespace

std::string AdviseOnFitting(const PlanInputs& inputs, const v1::Plan& placed) {
  return Adviser(inputs, placed).Advice();
}

}  // namespace yoke

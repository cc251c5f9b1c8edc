#include "coordinator/plan/planner.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/arithmetic.h"
#include "coordinator/plan/placement.h"
#include "coordinator/plan/sizing.h"
#include "coordinator/plan/splits.h"
#include "coordinator/plan/subsets.h"

namespace yoke {
namespace {

constexpr int64_t kMaxMib = int64_t{1} << 30;

absl::Status CheckRange(const char* option, std::optional<int64_t> value, int64_t most) {
  if (!value || (*value >= 1 && *value <= most)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %d, but must be from 1 to %d", option, *value, most));
}

absl::Status CheckOptions(const PlanOptions& options) {
  if (options.split != "auto" && std::ranges::count(kSplits, options.split) == 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--split is \"%s\", but must be auto, tensor, layer or expert", options.split));
  }
  RETURN_IF_ERROR(CheckRange("--ranks", options.ranks, kMaxRanks));
  RETURN_IF_ERROR(CheckRange("--context", options.context, kMaxContext));
  RETURN_IF_ERROR(CheckRange("--parallel", options.parallel, kMaxParallel));
  RETURN_IF_ERROR(CheckRange("--vram-mib", options.vram_mib, kMaxMib));
  return CheckRange("--ram-mib", options.ram_mib, kMaxMib);
}

absl::StatusOr<std::vector<GpuList>> GpuCandidates(const v1::Topology& topology,
                                                   const PlanOptions& options) {
  if (!options.devices.empty()) {
    ASSIGN_OR_RETURN(const GpuList gpus, FindGpus(topology, options.devices));
    RETURN_IF_ERROR(CheckRange("the length of --devices", gpus.size(), kMaxRanks));
    if (options.ranks && *options.ranks != std::ssize(gpus)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "--ranks is %d, but the --devices list has %d", *options.ranks, gpus.size()));
    }
    return std::vector<GpuList>{gpus};
  }
  if (topology.gpus().empty()) {
    return absl::FailedPreconditionError(absl::StrCat(absl::StrJoin(topology.gpu_problems(), "; "),
                                                      ". To run on the CPU, give --devices cpu"));
  }
  if (options.ranks > topology.gpus_size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("--ranks is %d, but the number of usable GPUs is %d", *options.ranks,
                        topology.gpus_size()));
  }
  std::vector<GpuList> candidates = GpuSets(topology, options.ranks.value_or(2));
  // One GPU wins only if there is no other, or the others are too full to be of use.
  if (!options.ranks) {
    for (GpuList& single : GpuSets(topology, 1)) candidates.push_back(std::move(single));
  }
  return candidates;
}

absl::StatusOr<v1::Plan> TryPlan(const v1::Topology& topology, const ModelSpec& model,
                                 const PlanOptions& options) {
  const bool has_no_card = topology.gpus().empty() && topology.gpu_problems().empty();
  if (options.devices == "cpu" || (options.devices.empty() && has_no_card)) {
    return SizePlan(topology, model, options, PlaceCpuRanks(topology, options.ranks.value_or(1)));
  }
  ASSIGN_OR_RETURN(const std::vector<GpuList> candidates, GpuCandidates(topology, options));
  return PlanBestSubset(topology, model, options, candidates);
}

// Finds options that would make a model fit, by trying them.
class Adviser {
 public:
  Adviser(const v1::Topology& topology, const ModelSpec& model, const PlanOptions& options)
      : topology_(topology), model_(model), options_(options) {}

  std::string Advice() && {
    TryShorterContext();
    TryWith("--parallel 1", [](PlanOptions& options) { options.parallel = 1; });
    TryHigherLimit("--vram-mib", &PlanOptions::vram_mib);
    TryHigherLimit("--ram-mib", &PlanOptions::ram_mib);
    TryMoreGpus();
    TryWith("--devices cpu", [](PlanOptions& options) { options.devices = "cpu"; });
    if (!remedies_.empty()) return "It would fit with " + absl::StrJoin(remedies_, ", or with ");
    if (TryPlan(topology_, model_, {.devices = options_.devices}).ok()) {
      return "It would fit without --ranks, --context, --parallel, --vram-mib and --ram-mib";
    }
    return "No one option would make it fit: free some memory, or use a smaller quantisation";
  }

 private:
  template <typename Change>
  bool FitsWith(Change change) const {
    PlanOptions changed = options_;
    change(changed);
    return TryPlan(topology_, model_, changed).ok();
  }

  template <typename Change>
  bool TryWith(std::string remedy, Change change) {
    const bool fits = FitsWith(change);
    if (fits) remedies_.push_back(std::move(remedy));
    return fits;
  }

  // The value nearest to `refused` that fits, if `far` does.
  template <typename T>
  std::optional<T> Nearest(std::optional<T> PlanOptions::* option, T refused, T far) const {
    const auto fits = [&](T value) {
      return FitsWith([&](PlanOptions& options) { options.*option = value; });
    };
    if (!fits(far)) return std::nullopt;
    while (std::abs(far - refused) > 1) {
      const T middle = (far + refused) / 2;
      (fits(middle) ? far : refused) = middle;
    }
    return far;
  }

  void TryShorterContext() {
    if (!options_.context) return;
    if (const auto context = Nearest(&PlanOptions::context, *options_.context, 1)) {
      remedies_.push_back(absl::StrCat("--context ", *context));
    }
  }

  void TryHigherLimit(const char* name, std::optional<int64_t> PlanOptions::* limit) {
    const std::optional<int64_t> given = options_.*limit;
    if (!given) return;
    if (const auto mib = Nearest(limit, *given, kMaxMib)) {
      remedies_.push_back(absl::StrCat(name, " ", *mib));
    }
  }

  void TryMoreGpus() {
    std::vector<v1::Gpu> gpus(topology_.gpus().begin(), topology_.gpus().end());
    std::ranges::stable_sort(gpus, std::greater(), &v1::Gpu::free_bytes);
    std::string list;
    for (int count = 1; count <= std::min(topology_.gpus_size(), kMaxRanks); ++count) {
      absl::StrAppend(&list, count > 1 ? "," : "", gpus[count - 1].index());
      const auto change = [&](PlanOptions& options) {
        options.devices = list;
        options.ranks.reset();
      };
      if (TryWith("--devices " + list + (options_.ranks ? " and no --ranks" : ""), change)) return;
    }
  }

  const v1::Topology& topology_;
  const ModelSpec& model_;
  const PlanOptions& options_;
  std::vector<std::string> remedies_;
};

}  // namespace

absl::StatusOr<v1::Plan> MakePlan(const v1::Topology& topology, const ModelSpec& model,
                                  const PlanOptions& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  if (UsableCores(topology) == 0) {
    return absl::FailedPreconditionError("the machine shows no core that this process may use");
  }
  absl::StatusOr<v1::Plan> plan = TryPlan(topology, model, options);
  if (!absl::IsResourceExhausted(plan.status())) return plan;
  return absl::ResourceExhaustedError(
      absl::StrCat(plan.status().message(), ". ", Adviser(topology, model, options).Advice()));
}

}  // namespace yoke

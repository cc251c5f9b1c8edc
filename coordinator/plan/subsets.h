// Ranks the sets of GPUs that could run a model.
#pragma once

#include <string>
#include <vector>

#include "common/architectures/model_spec.h"
#include "common/status.h"
#include "coordinator/plan/options.h"
#include "coordinator/plan/placement.h"

namespace yoke {

// The GPUs of a --devices list, in its order.
absl::StatusOr<GpuList> FindGpus(const v1::Topology& topology, const std::string& list);

// Every set of `size` different GPUs.
std::vector<GpuList> GpuSets(const v1::Topology& topology, int size);

// The plan for the best of `candidates`, with the ranking in `subsets`. Fit comes first, then
// more GPUs, then each set's weakest link, then free VRAM. If none
// fits, fails as SizePlan does for the set with the most VRAM.
absl::StatusOr<v1::Plan> PlanBestSubset(const v1::Topology& topology, const ModelSpec& model,
                                        const PlanOptions& options,
                                        const std::vector<GpuList>& candidates);

}  // namespace yoke

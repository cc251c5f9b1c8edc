// Ranks the sets of GPUs that could run a model.
#pragma once

#include <tuple>
#include <vector>

#include "common/base/status.h"
#include "coordinator/plan/inputs.h"
#include "coordinator/topology/links.h"
#include "proto/plan.pb.h"

namespace yoke {

// What comes before speed when plans on different devices are compared. Higher is better: fewer
// GPUs that another instance uses, and then a longer context, which counts up to `most_context`.
using Standing = std::tuple<int, int>;
Standing StandingOf(const v1::Topology& topology, const v1::Plan& plan,
                    int most_context = kMaxContext);

// The ranks' places on the set that --subset names, with the context that it was timed with, and
// with the ranking. Fails with InvalidArgument if there is no such set.
//
// Best first: by standing, cost, links, locality and free VRAM. Each set that can is timed with the
// context of the one that stands best. One of `fallbacks` is listed only if it stands better than
// all of `sets`, or is faster than a best one that is too cramped for some split.
//
// Measured rates are ignored, so that noise cannot reorder equal sets between `yoke plan` and
// `yoke serve --subset`. So is a cold node, unless no set fits without it; but a set that lies
// wholly on a named one counts as not fitting.
absl::StatusOr<v1::Plan> ChooseSubset(const PlanInputs& inputs, const std::vector<GpuList>& sets,
                                      const std::vector<GpuList>& fallbacks);

}  // namespace yoke

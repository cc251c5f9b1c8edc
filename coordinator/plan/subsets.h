// Ranks the sets of GPUs that could run a model.
#pragma once

#include <tuple>
#include <vector>

#include "common/base/status.h"
#include "coordinator/plan/inputs.h"
#include "coordinator/topology/links.h"
#include "proto/plan.pb.h"

namespace yoke {

// What comes before speed when plans that fit are compared. Higher is better: fewer GPUs that
// another instance uses, and then a context that is nearer to an ample one.
using Standing = std::tuple<int, int>;
Standing StandingOf(const PlanInputs& inputs, const v1::Plan& plan);

struct RankedSet {
  GpuList gpus;
  v1::Subset subset;
};

// Best first: sets that fit, then those whose experts would spill, then the rest; within each, by
// standing, predicted time, links, locality and free VRAM. One of `fallbacks` is listed only if it
// fits or stands better than all of `sets`. Measured rates are ignored, so that noise cannot
// reorder equal sets between `yoke plan` and `yoke serve --subset`. So is a cold node, unless no
// set fits without it; but a set that lies wholly on a named one counts as not fitting.
std::vector<RankedSet> RankSubsets(const PlanInputs& inputs, const std::vector<GpuList>& sets,
                                   const std::vector<GpuList>& fallbacks);

}  // namespace yoke

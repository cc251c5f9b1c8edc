// Measures how fast a rank's hardware is.
#pragma once

#include <functional>
#include <vector>

#include "common/base/status.h"
#include "proto/plan.pb.h"
#include "proto/rates.pb.h"
#include "worker/runner/runner.h"

namespace yoke {

// Gives this rank's GPU, its RAM as threads on `cpus` read it (-1 for one that is not pinned), and
// the all-reduce, where each exists. All ranks call it at the same time, so each sees the
// part of a shared bus that it would get in use. Takes a fraction of a second. The back end must
// not be used for a model afterwards. `on_progress` is called as each measurement of the links or
// the RAM begins.
absl::StatusOr<v1::Rates> MeasureRates(
    const RankContext& context, const v1::Plan& plan, const std::vector<int>& cpus,
    const std::function<void()>& on_progress = [] {});

}  // namespace yoke

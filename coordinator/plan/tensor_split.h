// The `tensor` split: every rank has a share of every layer.
#pragma once

#include <vector>

#include "common/architectures/model_spec.h"
#include "proto/plan.pb.h"

namespace yoke {

// Sets the vocabulary and layers of the plan's ranks, in proportion to their positive `weights` as
// far as the model's cuts allow. Shares may be empty.
void SplitTensors(const ModelSpec& model, const std::vector<double>& weights, v1::Plan& plan);

}  // namespace yoke

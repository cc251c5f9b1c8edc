// The three splits. Each is only a setting of the plan's ranges: common/model/flow.h
// derives the exchanges from those.
#pragma once

#include <string_view>
#include <vector>

#include "common/base/status.h"
#include "common/model/model_spec.h"
#include "proto/plan.pb.h"

namespace yoke {

// | Split  | Divided by the weights                  | Not divided                                |
// | tensor | Every matrix; shards may be empty       | Norms and routers are on every rank        |
// | layer  | The layers' bytes; at least one layer   | Embedding: first rank. Head: last rank     |
// | expert | Each layer's experts, given out whole   | Attention, KV and vocabulary: first rank   |
inline constexpr std::string_view kSplits[] = {"tensor", "layer", "expert"};
// With several hosts: `layer` among the hosts, and `tensor` among the ranks of each.
inline constexpr std::string_view kHybridSplit = "hybrid";

// Fails with InvalidArgument and the numbers if the model's shape does not allow that split over so
// many ranks or hosts.
absl::Status CheckSplit(const ModelSpec& model, std::string_view split, int ranks, int hosts = 1);

// Sets the plan's `split`, and the ranges of its ranks in proportion to their positive `weights`,
// as far as the model's cuts allow. Fails as CheckSplit does, and then leaves the plan as it was.
absl::Status SplitModel(const ModelSpec& model, std::string_view split,
                        const std::vector<double>& weights, v1::Plan& plan);

// Under the layer split, gives every rank some of each layer's experts for the shared prompt path.
// A layer's owner gets `owner_weights[rank]` times as many as each of the others. Does nothing
// unless there are several ranks on one host, and an expert for each.
void ShareLayers(const ModelSpec& model, const std::vector<double>& owner_weights, v1::Plan& plan);

}  // namespace yoke

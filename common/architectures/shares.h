// How a model may be divided among ranks.
#pragma once

#include "common/architectures/model_spec.h"
#include "common/status.h"

namespace yoke {

namespace v1 {
class LayerShare;
class Plan;
class Range;
class RankPlan;
}  // namespace v1

Interval ToInterval(const v1::Range& range);

const v1::Range& EmbeddingRows(const v1::RankPlan& rank);

bool HasFeedForward(const v1::LayerShare& share);

// Both ends of a layer's ranges must be multiples of these, because a matrix's input can be cut
// only between blocks. Each divides its whole. Expert ids and the vocabulary can be cut anywhere.
struct LayerCuts {
  int heads = 1;
  int dense_columns = 1;
  int expert_columns = 1;
};

LayerCuts LegalCuts(const ModelSpec& model, int layer);

// The KV heads that the query heads `heads` read.
Interval KvHeadsOf(const ModelSpec& model, Interval heads);

// Fails, with the numbers, unless the ranks' ranges give every weight exactly one owner.
absl::Status CheckCoverage(const ModelSpec& model, const v1::Plan& plan);

}  // namespace yoke

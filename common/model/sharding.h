// How a model may be divided among ranks.
#pragma once

#include "common/base/status.h"
#include "common/model/model_spec.h"

namespace yoke {

namespace v1 {
class LayerShare;
class Plan;
class Range;
class RankPlan;
}  // namespace v1

Interval ToInterval(const v1::Range& range);

const v1::Range& EmbeddingRows(const v1::RankPlan& rank);

bool HasExperts(const v1::LayerShare& share);

// Whether ranks may compute experts that they do not hold, for prompts.
bool HasSharedPath(const v1::Plan& plan);

// Both ends of a layer's ranges must be multiples of these, because a matrix's input can be cut
// only between blocks. Each divides its whole. Expert ids and the vocabulary can be cut anywhere.
struct LayerCuts {
  int heads = 1;
  int dense_columns = 1;
  int expert_columns = 1;
};

LayerCuts LegalCuts(const Layer& layer);

// Fails, with the numbers, if a range is out of bounds or not on a legal cut.
absl::Status CheckRanges(const ModelSpec& model, const v1::RankPlan& rank);

// Fails, with the numbers, unless the ranks' ranges give every weight exactly one owner.
absl::Status CheckCoverage(const ModelSpec& model, const v1::Plan& plan);

}  // namespace yoke

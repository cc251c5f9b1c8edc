#include "tests/common/models/test_plan.h"

#include <numeric>

#include "common/architectures/shares.h"

namespace yoke::testing {

v1::Plan DividedPlan(const ModelSpec& model, const std::vector<int>& weights, bool whole_experts) {
  v1::Plan plan;
  plan.set_context(256);
  plan.set_parallel(7);
  plan.set_step_rows(224);
  plan.set_kv_pages(28);
  plan.set_parked_states(4);
  const int total = std::accumulate(weights.begin(), weights.end(), 0);
  int before = 0;
  for (const int weight : weights) {
    const auto share = [&](v1::Range* range, int whole, int cut, bool divided = true) {
      range->set_begin(divided ? whole / cut * before / total * cut : 0);
      range->set_end(divided ? whole / cut * (before + weight) / total * cut : whole);
    };
    v1::RankPlan& rank = *plan.add_ranks();
    rank.set_gpu(-1);
    share(rank.mutable_vocabulary(), model.vocabulary, 1);
    for (int i = 0; i < std::ssize(model.layers); ++i) {
      const LayerCuts cuts = LegalCuts(model, i);
      v1::LayerShare& layer = *rank.add_layers();
      share(layer.mutable_heads(), model.HeadsOf(i), cuts.heads);
      share(layer.mutable_dense_columns(), model.dense_width, cuts.dense_columns);
      share(layer.mutable_experts(), model.experts, 1, whole_experts);
      share(layer.mutable_expert_columns(), model.expert_width, cuts.expert_columns,
            !whole_experts);
    }
    before += weight;
  }
  return plan;
}

}  // namespace yoke::testing

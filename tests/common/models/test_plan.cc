#include "tests/common/models/test_plan.h"

#include <numeric>

#include "common/model/sharding.h"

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
    const auto share = [&](v1::Range* range, int all, int cut, bool divided = true) {
      range->set_begin(divided ? all / cut * before / total * cut : 0);
      range->set_end(divided ? all / cut * (before + weight) / total * cut : all);
    };
    v1::RankPlan& rank = *plan.add_ranks();
    rank.set_gpu(-1);
    share(rank.mutable_vocabulary(), model.vocabulary, 1);
    for (const Layer& whole : model.layers) {
      const LayerCuts cuts = LegalCuts(whole);
      const FeedForward& ffn = whole.ffn;
      v1::LayerShare& layer = *rank.add_layers();
      share(layer.mutable_heads(), whole.mixer.heads, cuts.heads);
      share(layer.mutable_dense_columns(), ffn.dense_width(), cuts.dense_columns);
      share(layer.mutable_experts(), ffn.expert_count(), 1, whole_experts);
      share(layer.mutable_expert_columns(), ffn.expert_width(), cuts.expert_columns,
            !whole_experts);
    }
    before += weight;
  }
  return plan;
}

}  // namespace yoke::testing

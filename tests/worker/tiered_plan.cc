#include "tests/worker/tiered_plan.h"

#include "common/model/cache_layout.h"
#include "coordinator/plan/splits.h"

namespace yoke::testing {

void AddTiers(const ModelSpec& model, const Tiering& tiering, v1::Plan& plan) {
  if (tiering.slots > 0) {
    plan.set_own_rows(tiering.path >= v1::PROMPT_PATH_BORROWED ? 16 : plan.step_rows());
    plan.add_prompt_options()->set_path(tiering.path);
    ShareLayers(model, std::vector<double>(plan.ranks_size(), 2), plan);
  }
  for (int index = 0; v1::RankPlan & rank : *plan.mutable_ranks()) {
    v1::ExpertTiers& tiers = *rank.mutable_tiers();
    if (tiering.slots > 0) tiers.mutable_cache()->set_most_slots(tiering.slots);
    const RankLayout layout = LayOutRank(model, plan, index++).value();
    const auto part = [&](double fraction) {
      return static_cast<int64_t>(fraction * static_cast<double>(layout.weights.ExpertBytes()));
    };
    tiers.set_hot_bytes(part(tiering.hot));
    tiers.set_cold_bytes(part(tiering.cold));
    if (tiering.cold > 0) rank.set_cold_node(0);
    if (tiering.slots == 0) continue;
    v1::ExpertCache& cache = *tiers.mutable_cache();
    v1::Plan exact = plan;
    exact.set_exact(true);
    const CacheLayout sizes = LayOutCache(layout, exact);
    cache.set_bytes(tiering.borrows_pages ? sizes.least_bytes
                                          : layout.weights.ExpertBytes() +
                                                sizes.WantedLoanBytes(layout, plan.step_rows()));
    cache.set_resident_bytes(part(tiering.resident));
    cache.set_pcie_bytes_per_second(10e9);
    cache.set_cores_bytes_per_second(5e9);
  }
}

}  // namespace yoke::testing

// Expert prefetching on the CPU. While the GPU runs attention, the cores read the experts that the
// next layer is predicted to miss into their L2 caches, so that they later compute them without
// waiting for RAM.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "worker/offload/expert_cache.h"
#include "worker/offload/host_expert_store.h"

namespace yoke {

class CpuPrefetcher {
 public:
  CpuPrefetcher(const HostExpertStore& store, const ExpertCache& cache, int experts_per_row)
      : store_(store), cache_(cache), experts_per_row_(experts_per_row) {}

  // Takes the logits that the next layer's router gives for each row of the present layer's input.
  void Forecast(std::span<const float> logits) { logits_.assign(logits.begin(), logits.end()); }

  // Reads for `layer` until it is done, or until `word` differs from `value`. Each call uses up the
  // forecast, and does nothing without one.
  void Prefetch(const HostExpertStore::Layer& layer, uint32_t& word, uint32_t value);

  // Of an expert, by the last call.
  int64_t PrefetchedBytes(int id) const;

 private:
  // More would evict each other, or not be read in time.
  static constexpr size_t kMostExpertsPerRow = 3;
  static constexpr size_t kMostExperts = 6;

  void ChooseExperts(const HostExpertStore::Layer& layer);

  const HostExpertStore& store_;
  const ExpertCache& cache_;
  const int experts_per_row_;
  std::vector<float> logits_;
  std::vector<int> ranked_, ids_;
  std::atomic<int64_t> bytes_ = 0;  // Of those, in their order.
};

}  // namespace yoke

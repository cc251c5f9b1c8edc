// Uses the time in which the GPU runs attention: the CPU reads the experts that the next layer is
// forecast to miss into its caches, so that it later computes them without waiting for RAM.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "worker/tiers/expert_cache.h"
#include "worker/tiers/expert_homes.h"

namespace yoke {

class Warmer {
 public:
  Warmer(const ExpertHomes& homes, const ExpertCache& cache, int experts_per_row)
      : homes_(homes), cache_(cache), experts_per_row_(experts_per_row) {}

  // Takes the logits that the next layer's router gives for each row of the present layer's input.
  void Forecast(std::span<const float> logits) { logits_.assign(logits.begin(), logits.end()); }

  // Reads for `layer` until it is done, or until `word` differs from `value`. Each call uses up the
  // forecast, and does nothing without one.
  void Warm(const ExpertHomes::Layer& layer, uint32_t& word, uint32_t value);

  // Of an expert, by the last call.
  int64_t WarmBytes(int id) const;

 private:
  // More would push each other out, or not be read in time.
  static constexpr size_t kMostExpertsPerRow = 3;
  static constexpr size_t kMostExperts = 6;

  void ChooseExperts(const ExpertHomes::Layer& layer);

  const ExpertHomes& homes_;
  const ExpertCache& cache_;
  const int experts_per_row_;
  std::vector<float> logits_;
  std::vector<int> ranked_, ids_;
  std::atomic<int64_t> bytes_ = 0;  // Of those, in their order.
};

}  // namespace yoke

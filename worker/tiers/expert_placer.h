// Decides where each expert of one question is computed: in its slot, in a slot that it is fetched
// into, or on the CPU.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "worker/tiers/expert_cache.h"
#include "worker/tiers/expert_homes.h"
#include "worker/tiers/miss_divider.h"
#include "worker/tiers/slots.h"
#include "worker/tiers/warmer.h"

namespace yoke {

class ExpertPlacer {
 public:
  struct Parts {
    const ExpertHomes& homes;
    ExpertCache& cache;
    ExpertUses& uses;
    bool fetches_all = false;
    Slots staging;  // For fetches of experts that are not page-locked.
  };

  struct Question {
    const ExpertHomes::Layer& layer;
    std::span<Choice> choices;  // Those that the CPU is not to compute become -1.
    int rows = 0;
    int pass_rows = 0;
    int queue = 0;
    MissDivider& divider;
    const Warmer& warmer;
    // If the cores are at work for the other queue, for how much longer.
    std::optional<double> busy_seconds;
    std::span<const int> arriving;  // What the other queue is still fetching.
  };

  struct Division {
    int placements = 0;
    std::vector<int> fetched;               // The ids of the first placements.
    std::vector<MissDivider::Miss> hosted;  // What the CPU is to compute.
  };

  explicit ExpertPlacer(const Parts& parts);

  // Fills `placements` and `division`, and adds to `traffic`.
  void Place(const Question& question, Placement* placements, Division& division,
             v1::ExpertTraffic& traffic);
  void EndPass();

 private:
  void FindMisses(const Question& question, v1::ExpertTraffic& traffic);
  bool Promote(const ExpertHomes::Layer& layer);
  int ChooseFetches(const Question& question);
  const std::byte* SourceOf(int id, int stage) const;

  const Parts parts_;
  // Of the last question.
  std::vector<int> chosen_, misses_;
  std::vector<MissDivider::Miss> demands_;  // Of those misses, unless all must be fetched.
  // By id.
  std::vector<int32_t> rows_;    // That chose it in the last question,
  std::vector<int32_t> counts_;  // and in this pass.
  std::vector<bool> is_hosted_;  // Whether the last question left it to the CPU.
};

}  // namespace yoke

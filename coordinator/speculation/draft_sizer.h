// Decides how many draft tokens are worth verifying, from the times of real steps.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "coordinator/speculation/draft.h"
#include "coordinator/speculation/optimistic_average.h"

namespace yoke {

// All steps here have rows of the same number of sequences, and no prefill chunk.
class DraftSizer {
 public:
  struct Choice {
    std::vector<int> tokens;  // Of each draft.
    double gain = 1;          // Over plain steps.

    int depth() const { return std::ranges::max(tokens); }
  };

  DraftSizer(const DraftLimits& limits, int sequences);

  // How many tokens of each sequence's draft give the most tokens a second. That is none while a
  // plain step must be timed.
  Choice Choose(std::span<const Draft> drafts) const { return Choose(drafts, 0); }
  // Likewise for those that the head is yet to make, which have only their chances.
  Choice ChooseToDraft(std::span<const Draft> drafts) const {
    return Choose(drafts, drafting_cost_.value());
  }

  // Without draft tokens, the step was a plain one.
  void Learn(int draft_tokens, double seconds);

  void LearnDrafting(int depth, double seconds);

  double plain_seconds() const { return plain_seconds_.value(); }

 private:
  Choice Choose(std::span<const Draft> drafts, double depth_cost) const;

  const DraftLimits limits_;
  int plain_steps_due_ = 4;
  int verifies_in_a_row_ = 0;
  OptimisticAverage plain_seconds_ = {0, 0, 16};
  // In plain steps, by draft tokens, since all steps slow down together as the context grows.
  std::vector<OptimisticAverage> costs_;
  OptimisticAverage drafting_cost_;  // Of a token for each sequence.
};

}  // namespace yoke

// Decides how much of a draft is worth verifying, from the times of real steps.
#pragma once

#include <span>
#include <vector>

#include "common/base/op_limits.h"
#include "coordinator/speculation/optimistic_average.h"

namespace yoke {

// All steps here are those of a sequence that decodes alone.
class DraftSizer {
 public:
  struct Choice {
    int tokens = 0;
    double gain = 1;  // Over plain steps.
  };

  explicit DraftSizer(bool takes_whole_drafts);

  // How many tokens of a draft with these chances give the most tokens a second. That is none while
  // a plain step must be timed.
  Choice Choose(std::span<const double> chances) const { return Choose(chances, 0); }
  // Likewise for one that the head is yet to make.
  Choice ChooseToDraft(std::span<const double> chances) const {
    return Choose(chances, drafting_cost_.value());
  }

  // With one row, the step was a plain one.
  void Learn(int rows, double seconds);

  void LearnDrafting(int tokens, double seconds);

  double plain_seconds() const { return plain_seconds_.value(); }

 private:
  Choice Choose(std::span<const double> chances, double token_cost) const;

  const bool takes_whole_drafts_;
  int plain_steps_due_ = 4;
  int verifies_in_a_row_ = 0;
  OptimisticAverage plain_seconds_ = {0, 0, 16};
  // In plain steps, by rows, since all steps slow down together as the context grows.
  std::vector<OptimisticAverage> costs_;
  OptimisticAverage drafting_cost_;  // Of a token.
};

}  // namespace yoke

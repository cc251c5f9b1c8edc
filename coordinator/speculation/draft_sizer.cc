#include "coordinator/speculation/draft_sizer.h"

#include <algorithm>
#include <bit>

namespace yoke {
namespace {

constexpr double kPriorCostOfRow = 0.1;
constexpr double kFirstCostOfRow = 0.25;
constexpr double kPriorCostOfDrafting = 0.03;
constexpr double kLeastGain = 1.02;
constexpr double kShortestStepSeconds = 1e-6;
constexpr int kMostVerifiesInARow = 32;
// Trying a size that has lost then takes under 3% of the time, even if each row of a verify batch
// costs three plain steps.
constexpr double kFading = 1.0 / 1024;

OptimisticAverage Cost(double prior) { return {prior, 0.5, 32}; }

}  // namespace

DraftSizer::DraftSizer(bool takes_whole_drafts)
    : takes_whole_drafts_(takes_whole_drafts), drafting_cost_(Cost(kPriorCostOfDrafting)) {
  for (int rows = 0; rows <= kMaxVerifyRows; ++rows) {
    costs_.push_back(Cost(1 + kPriorCostOfRow * (rows - 1)));
    costs_.back().Add(1 + kFirstCostOfRow * (rows - 1));
  }
}

DraftSizer::Choice DraftSizer::Choose(std::span<const double> chances, double token_cost) const {
  const auto most = static_cast<int>(chances.size());
  if (plain_steps_due_ > 0) return {};
  if (takes_whole_drafts_) return {most};
  Choice best;
  double expected_tokens = 1;
  double all_right = 1;
  double cost = 1;
  for (int count = 1; count <= most; ++count) {
    all_right *= chances[count - 1];
    expected_tokens += all_right;
    // Fewer sizes are sooner learnt.
    if (count < most && !std::has_single_bit(static_cast<unsigned>(count + 1))) continue;
    cost = std::max(cost, costs_[count + 1].value());  // More rows are no cheaper.
    const double gain = expected_tokens / (cost + count * token_cost);
    if (gain > std::max(best.gain, kLeastGain)) best = {count, gain};
  }
  return best;
}

// After an odd time, plain steps show whether all steps have changed, as with another context.
void DraftSizer::Learn(int rows, double seconds) {
  seconds = std::max(seconds, kShortestStepSeconds);
  for (OptimisticAverage& cost : costs_) cost.Fade(kFading);
  drafting_cost_.Fade(kFading);
  const bool was_taken = rows > 1
                             ? costs_[rows].AddUnlessOdd(std::max(seconds / plain_seconds(), 1.0))
                             : plain_seconds_.AddUnlessOdd(seconds);
  verifies_in_a_row_ = rows > 1 ? verifies_in_a_row_ + 1 : 0;
  if (rows == 1 && plain_steps_due_ > 0) --plain_steps_due_;
  if (verifies_in_a_row_ == kMostVerifiesInARow || (!was_taken && !takes_whole_drafts_)) {
    plain_steps_due_ = std::max(plain_steps_due_, 1);
  }
}

void DraftSizer::LearnDrafting(int tokens, double seconds) {
  drafting_cost_.AddUnlessOdd(seconds / plain_seconds() / tokens);
}

}  // namespace yoke

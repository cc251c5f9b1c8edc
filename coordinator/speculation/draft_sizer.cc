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

DraftSizer::DraftSizer(const DraftLimits& limits, int sequences)
    : limits_(limits), drafting_cost_(Cost(kPriorCostOfDrafting)) {
  for (int tokens = 0; tokens <= limits.tokens; ++tokens) {
    costs_.push_back(Cost(1 + kPriorCostOfRow * tokens / sequences));
    costs_.back().Add(1 + kFirstCostOfRow * tokens / sequences);
  }
}

// Takes the draft tokens in the order of their chances of being accepted.
DraftSizer::Choice DraftSizer::Choose(std::span<const Draft> drafts, double depth_cost) const {
  Choice taken = {std::vector<int>(drafts.size())};
  if (plain_steps_due_ > 0) return taken;
  Choice best = taken;
  int offered = 0;
  std::vector<double> next_chances;  // Negative once a draft is used up.
  for (const Draft& draft : drafts) {
    offered += static_cast<int>(draft.chances.size());
    next_chances.push_back(draft.chances.empty() ? -1 : draft.chances.front());
  }
  const int most = std::min(offered, limits_.tokens);
  double tokens_per_sequence = 1;
  double cost = 1;
  for (int count = 1; count <= most; ++count) {
    const auto index = std::ranges::max_element(next_chances) - next_chances.begin();
    const std::vector<double>& chances = drafts[index].chances;
    double& chance = next_chances[index];
    tokens_per_sequence += chance / static_cast<double>(drafts.size());
    const int length = ++taken.tokens[index];
    chance = length < std::ssize(chances) ? chance * chances[length] : -1;
    // Fewer sizes are sooner learnt.
    if (count < most && !std::has_single_bit(static_cast<unsigned>(count + 1))) continue;
    cost = std::max(cost, costs_[count].value());  // More rows are no cheaper.
    const double gain = tokens_per_sequence / (cost + taken.depth() * depth_cost);
    if (gain > std::max(best.gain, kLeastGain)) best = {taken.tokens, gain};
  }
  return limits_.at_a_loss ? taken : best;
}

// After an odd time, plain steps show whether all steps have changed, as with another context.
void DraftSizer::Learn(int draft_tokens, double seconds) {
  seconds = std::max(seconds, kShortestStepSeconds);
  for (OptimisticAverage& cost : costs_) cost.Fade(kFading);
  drafting_cost_.Fade(kFading);
  const bool is_plain = draft_tokens == 0;
  const bool was_taken =
      is_plain ? plain_seconds_.AddUnlessOdd(seconds)
               : costs_[draft_tokens].AddUnlessOdd(std::max(seconds / plain_seconds(), 1.0));
  verifies_in_a_row_ = is_plain ? 0 : verifies_in_a_row_ + 1;
  if (is_plain && plain_steps_due_ > 0) --plain_steps_due_;
  if (verifies_in_a_row_ == kMostVerifiesInARow || (!was_taken && !limits_.at_a_loss)) {
    plain_steps_due_ = std::max(plain_steps_due_, 1);
  }
}

void DraftSizer::LearnDrafting(int depth, double seconds) {
  drafting_cost_.AddUnlessOdd(seconds / plain_seconds() / depth);
}

}  // namespace yoke

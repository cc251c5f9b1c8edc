#include "coordinator/scheduler/head_drafter.h"

#include <algorithm>
#include <cmath>

namespace yoke {

std::vector<double> HeadDrafter::Prospects(int count) const {
  std::vector<double> chances(count, by_depth_.back());
  std::copy_n(by_depth_.begin(), std::min(chances.size(), by_depth_.size()), chances.begin());
  return chances;
}

void HeadDrafter::Take(Tokens tokens, std::span<const internal::OutputToken* const> guesses) {
  first_position_ = tokens.size();
  next_ = 0;
  guesses_.clear();
  for (const internal::OutputToken* guess : guesses) {
    // A NaN, from a head that overflows, counts as no confidence.
    const float probability = guess->logprob() < 1 ? std::exp(guess->logprob()) : 0;
    const auto levels = static_cast<int>(by_confidence_.size());
    const auto level = static_cast<int>(probability * static_cast<float>(levels));
    guesses_.push_back({guess->token(), std::min(level, levels - 1)});
  }
}

Draft HeadDrafter::Propose(Tokens tokens, int count) {
  for (; next_ < guesses_.size() && first_position_ + next_ < tokens.size(); ++next_) {
    const Guess guess = guesses_[next_];
    const bool was_right = guess.token == tokens[first_position_ + next_];
    LearnChance(by_depth_[std::min(next_, by_depth_.size() - 1)], was_right);
    LearnChance(by_confidence_[guess.confidence], was_right);
    if (!was_right) Forget();
  }
  Draft draft;
  for (size_t i = next_; i < std::min(guesses_.size(), next_ + count); ++i) {
    draft.tokens.push_back(guesses_[i].token);
    draft.chances.push_back(by_confidence_[guesses_[i].confidence]);
  }
  return draft;
}

void HeadDrafter::Fade() {
  constexpr double kRate = 1.0 / 512;
  for (double& chance : by_depth_) chance += std::max(kUsualChance - chance, 0.0) * kRate;
}

}  // namespace yoke

#include "coordinator/scheduler/head_drafter.h"

#include <algorithm>
#include <cmath>

namespace yoke {

std::vector<double> HeadDrafter::Prospects(int count) const {
  std::vector<double> chances(count);
  double chance = 1;  // Deeper guesses are seldom seen, and are no better.
  for (size_t i = 0; i < chances.size(); ++i) {
    chances[i] = chance = std::min(chance, by_depth_[std::min(i, by_depth_.size() - 1)].value());
  }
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
    by_depth_[std::min(next_, by_depth_.size() - 1)].Add(was_right ? 1 : 0);
    by_confidence_[guess.confidence].Add(was_right ? 1 : 0);
    if (!was_right) Forget();
  }
  Draft draft;
  for (size_t i = next_; i < std::min(guesses_.size(), next_ + count); ++i) {
    draft.tokens.push_back(guesses_[i].token);
    draft.chances.push_back(by_confidence_[guesses_[i].confidence].value());
  }
  return draft;
}

void HeadDrafter::Fade() {
  constexpr double kFading = 1.0 / 256;
  for (HopefulMean& chance : by_depth_) chance.Fade(kFading);
  for (HopefulMean& chance : by_confidence_) chance.Fade(kFading);
}

}  // namespace yoke

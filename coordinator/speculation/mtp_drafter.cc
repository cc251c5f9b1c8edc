#include "coordinator/speculation/mtp_drafter.h"

#include <algorithm>
#include <cmath>

namespace yoke {

std::vector<double> MtpDrafter::ExpectedChances(int count) const {
  std::vector<double> chances(count);
  double chance = 1;  // Deeper draft tokens are seldom seen, and are no better.
  for (size_t i = 0; i < chances.size(); ++i) {
    chances[i] = chance = std::min(chance, by_depth_[std::min(i, by_depth_.size() - 1)].value());
  }
  return chances;
}

void MtpDrafter::Take(Tokens tokens, std::span<const internal::OutputToken* const> outputs) {
  first_position_ = tokens.size();
  next_ = 0;
  drafted_.clear();
  for (const internal::OutputToken* output : outputs) {
    // A NaN, from a head that overflows, counts as no confidence.
    const float probability = output->logprob() < 1 ? std::exp(output->logprob()) : 0;
    const auto levels = static_cast<int>(by_confidence_.size());
    const auto level = static_cast<int>(probability * static_cast<float>(levels));
    drafted_.push_back({output->token(), std::min(level, levels - 1)});
  }
}

Draft MtpDrafter::Propose(Tokens tokens, int count) {
  for (; next_ < drafted_.size() && first_position_ + next_ < tokens.size(); ++next_) {
    const DraftToken drafted = drafted_[next_];
    const bool was_accepted = drafted.token == tokens[first_position_ + next_];
    by_depth_[std::min(next_, by_depth_.size() - 1)].Add(was_accepted ? 1 : 0);
    by_confidence_[drafted.confidence].Add(was_accepted ? 1 : 0);
    if (!was_accepted) Forget();
  }
  Draft draft;
  for (size_t i = next_; i < std::min(drafted_.size(), next_ + count); ++i) {
    draft.tokens.push_back(drafted_[i].token);
    draft.chances.push_back(by_confidence_[drafted_[i].confidence].value());
  }
  return draft;
}

void MtpDrafter::Fade() {
  constexpr double kFading = 1.0 / 256;
  for (OptimisticAverage& chance : by_depth_) chance.Fade(kFading);
  for (OptimisticAverage& chance : by_confidence_) chance.Fade(kFading);
}

}  // namespace yoke

#include "coordinator/speculation/mtp_drafter.h"

#include <algorithm>
#include <cmath>

namespace yoke {

// A NaN, from a head that overflows, counts as no confidence.
void MtpDraft::Add(const internal::OutputToken& output) {
  tokens.push_back({output.token(), output.logprob() < 1 ? std::exp(output.logprob()) : 0});
}

std::vector<double> MtpDrafter::ExpectedChances(int count) const {
  std::vector<double> chances(count);
  double chance = 1;  // Deeper draft tokens are seldom seen, and are no better.
  for (size_t i = 0; i < chances.size(); ++i) {
    chances[i] = chance = std::min(chance, by_depth_[std::min(i, by_depth_.size() - 1)].value());
  }
  return chances;
}

OptimisticAverage& MtpDrafter::ChanceOf(MtpDraft::Token token) {
  const size_t levels = by_confidence_.size();
  const auto level = static_cast<size_t>(token.probability * static_cast<float>(levels));
  return by_confidence_[std::min(level, levels - 1)];
}

Draft MtpDrafter::Propose(MtpDraft& drafted, std::span<const int32_t> tokens, int count) {
  size_t& next = drafted.next;
  for (; next < drafted.tokens.size() && drafted.first_position + next < tokens.size(); ++next) {
    const bool was_accepted = drafted.tokens[next].id == tokens[drafted.first_position + next];
    by_depth_[std::min(next, by_depth_.size() - 1)].Add(was_accepted ? 1 : 0);
    ChanceOf(drafted.tokens[next]).Add(was_accepted ? 1 : 0);
    if (!was_accepted) drafted.tokens.clear();
  }
  Draft draft;
  for (size_t i = next; i < std::min(drafted.tokens.size(), next + count); ++i) {
    draft.tokens.push_back(drafted.tokens[i].id);
    draft.chances.push_back(ChanceOf(drafted.tokens[i]).value());
  }
  return draft;
}

void MtpDrafter::Fade() {
  constexpr double kFading = 1.0 / 256;
  for (OptimisticAverage& chance : by_depth_) chance.Fade(kFading);
  for (OptimisticAverage& chance : by_confidence_) chance.Fade(kFading);
}

}  // namespace yoke

// Keeps the draft head's last guesses, and learns how far to trust them.
#pragma once

#include <array>
#include <span>

#include "coordinator/scheduler/draft.h"
#include "coordinator/scheduler/hopeful_mean.h"
#include "proto/step.pb.h"

namespace yoke {

class HeadDrafter {
 public:
  using Tokens = std::span<const int32_t>;

  // The chances of `count` tokens that are yet to be drafted.
  std::vector<double> Prospects(int count) const;

  // Takes the head's guesses at what follows `tokens`.
  void Take(Tokens tokens, std::span<const internal::OutputToken* const> guesses);

  // Up to `count` of those that come after `tokens`, unless an earlier one was wrong.
  Draft Propose(Tokens tokens, int count);

  // Whether there are guesses, and Propose has not passed the first.
  bool is_fresh() const { return next_ == 0 && !guesses_.empty(); }

  void Forget() { guesses_.clear(); }

  // Prospects slowly recover, so that a head which has lost is tried again.
  void Fade();

 private:
  // Where a head gains little, a chance must be known to a few percent.
  static constexpr HopefulMean Chance(double hope) { return {hope, 4, 128}; }

  struct Guess {
    int32_t token;
    int confidence;  // An index of by_confidence_.
  };

  size_t first_position_ = 0;
  std::vector<Guess> guesses_;
  size_t next_ = 0;
  std::array<HopefulMean, 3> by_depth_ = {Chance(0.95), Chance(0.9), Chance(0.9)};
  // By the fifth in which the head's own probability lies.
  std::array<HopefulMean, 5> by_confidence_ = {Chance(0.5), Chance(0.6), Chance(0.7), Chance(0.8),
                                               Chance(0.9)};
};

}  // namespace yoke

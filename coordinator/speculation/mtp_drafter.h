// Keeps the MTP head's last draft tokens, and learns their acceptance rates.
#pragma once

#include <array>
#include <span>

#include "coordinator/speculation/draft.h"
#include "coordinator/speculation/optimistic_average.h"
#include "proto/step.pb.h"

namespace yoke {

class MtpDrafter {
 public:
  using Tokens = std::span<const int32_t>;

  // The chances of `count` tokens that are yet to be drafted.
  std::vector<double> ExpectedChances(int count) const;

  // Takes the head's draft of what follows `tokens`.
  void Take(Tokens tokens, std::span<const internal::OutputToken* const> outputs);

  // Up to `count` of those that come after `tokens`, unless an earlier one was rejected.
  Draft Propose(Tokens tokens, int count);

  // Whether there are draft tokens, and Propose has not passed the first.
  bool is_fresh() const { return next_ == 0 && !drafted_.empty(); }

  void Forget() { drafted_.clear(); }

  // The chances slowly recover, so that a head which has lost is tried again.
  void Fade();

 private:
  // Where a head gains little, a chance must be known to a few percent.
  static constexpr OptimisticAverage Chance(double prior) { return {prior, 4, 128}; }

  struct DraftToken {
    int32_t token;
    int confidence;  // An index of by_confidence_.
  };

  size_t first_position_ = 0;
  std::vector<DraftToken> drafted_;
  size_t next_ = 0;
  std::array<OptimisticAverage, 3> by_depth_ = {Chance(0.95), Chance(0.9), Chance(0.9)};
  // By the fifth in which the head's own probability lies.
  std::array<OptimisticAverage, 5> by_confidence_ = {Chance(0.5), Chance(0.6), Chance(0.7),
                                                     Chance(0.8), Chance(0.9)};
};

}  // namespace yoke

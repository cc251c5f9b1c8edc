// Keeps the MTP head's draft tokens, and learns their acceptance rates.
#pragma once

#include <array>
#include <span>

#include "coordinator/speculation/draft.h"
#include "coordinator/speculation/optimistic_average.h"
#include "proto/step.pb.h"

namespace yoke {

// The head's last draft for one sequence.
struct MtpDraft {
  struct Token {
    int32_t id;
    float probability;  // The head's own.
  };

  void Add(const internal::OutputToken& output);
  // Whether it has tokens, and MtpDrafter::Propose has not passed the first.
  bool is_fresh() const { return next == 0 && !tokens.empty(); }

  size_t first_position = 0;
  std::vector<Token> tokens;
  size_t next = 0;
};

class MtpDrafter {
 public:
  // The chances of `count` tokens that are yet to be drafted.
  std::vector<double> ExpectedChances(int count) const;

  // Up to `count` tokens of `drafted` that come after `tokens`, unless an earlier one was rejected.
  Draft Propose(MtpDraft& drafted, std::span<const int32_t> tokens, int count);

  // The chances slowly recover, so that a head which has lost is tried again.
  void Fade();

 private:
  // Where a head gains little, a chance must be known to a few percent.
  static constexpr OptimisticAverage Chance(double prior) { return {prior, 4, 128}; }

  OptimisticAverage& ChanceOf(MtpDraft::Token token);

  std::array<OptimisticAverage, 3> by_depth_ = {Chance(0.95), Chance(0.9), Chance(0.9)};
  // By the fifth in which the head's own probability lies.
  std::array<OptimisticAverage, 5> by_confidence_ = {Chance(0.5), Chance(0.6), Chance(0.7),
                                                     Chance(0.8), Chance(0.9)};
};

}  // namespace yoke

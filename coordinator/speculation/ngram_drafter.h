// Prompt lookup: drafts the tokens that followed the sequence's last n-gram where it stood before,
// as in an edit of a file.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "coordinator/speculation/draft.h"

namespace yoke {

// It checks its prediction at every token, whether or not that was drafted. So it learns the
// acceptance rate for each length of match without costing a step.
class NgramDrafter {
 public:
  using Tokens = std::span<const int32_t>;

  // Has `count` tokens, or none if the last two are new. `tokens` must start with the last call's.
  Draft Propose(Tokens tokens, int count);

 private:
  static constexpr int kLongestMatch = 32;

  // The `length` tokens before `next` equal the sequence's last ones.
  struct Match {
    int next = 0;
    int length = 0;
  };

  void Follow(Tokens tokens);
  void Index(Tokens tokens);
  Match Search(Tokens tokens) const;
  double& ChanceAfter(int length);

  // The lengths of the starts that end in each pair of tokens, chained by the pair's hash from the
  // longest to the shortest, and then to 0.
  std::vector<int> longest_by_hash_;
  std::vector<int> shorter_ = {0};
  Match match_;
  std::array<double, 5> chances_ = {0.3, 0.5, 0.7, 0.8, 0.9};  // After 2, 4, 8, 16 and 32 tokens.
};

}  // namespace yoke

// Speculative decoding's limits, what it proposes, and what it has gained.
#pragma once

#include <cstdint>
#include <vector>

namespace yoke {

struct DraftLimits {
  int tokens = 0;  // The most draft tokens in a step, or 0 for no speculation.
  bool at_a_loss = false;
  bool has_head = false;
  int sequences = 1;  // The most that speculate together.
};

struct Draft {
  std::vector<int32_t> tokens;
  std::vector<double> chances;  // That each token is accepted, if those before it are.
};

// Totals over the steps that could have had drafts.
struct DraftUse {
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;
  double seconds = 0;
  double plain_seconds = 0;  // What their tokens would have taken without drafts, by estimate.
};

}  // namespace yoke

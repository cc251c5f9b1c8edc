// The keys of a rank's CUDA graphs, for Backend::LaunchGraph.
#pragma once

#include "common/base/op_limits.h"

namespace yoke {

inline constexpr int kKeysOfAKind = 1 << 20;  // More than a step has rows.

constexpr int DecodeKey(int rows, bool withholds_tokens) { return withholds_tokens ? -rows : rows; }
constexpr int VerifyKey(int rows) { return kKeysOfAKind + rows; }
constexpr int DraftKey(int sequences, int depth) {
  return 2 * kKeysOfAKind + depth * kMaxDraftSequences + sequences;
}
constexpr int TimingKey(int number) { return 3 * kKeysOfAKind + number; }

}  // namespace yoke

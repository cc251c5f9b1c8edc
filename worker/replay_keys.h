// The keys of all that a rank gives to Backend::Replay.
#pragma once

namespace yoke {

inline constexpr int kKeysOfAKind = 1 << 20;  // More than a step has rows.

constexpr int DecodeKey(int rows, bool withholds_tokens) { return withholds_tokens ? -rows : rows; }
constexpr int StaggeredKey(int rows) { return kKeysOfAKind + rows; }
constexpr int DraftKey(int depth) { return 2 * kKeysOfAKind + depth; }

}  // namespace yoke

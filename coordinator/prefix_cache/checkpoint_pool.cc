#include "coordinator/prefix_cache/checkpoint_pool.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "common/op_limits.h"
#include "coordinator/prefix_cache/free_list.h"

namespace yoke {
namespace {

// A turn leaves up to so many checkpoints, any of which the next turn may need.
constexpr int kTurnCheckpoints = kMaxPromptMarks + 1;

}  // namespace

CheckpointPool::CheckpointPool(PrefixTree& tree, int capacity)
    : tree_(tree), entries_(capacity), free_(FreeList(capacity)) {}

// So short side requests make way for each other, and not a long conversation for them. Even the
// shortest prompt takes about as long as a page's.
double CheckpointPool::Worth(const Entry& entry) const {
  const auto age = static_cast<double>(clock_ - entry.used_at);
  return age == 0 ? HUGE_VAL : (entry.node->end + kPageTokens) / (age * age);
}

std::optional<int> CheckpointPool::Reserve() {
  if (free_.empty()) {
    auto stored = entries_ | std::views::filter([](const Entry& e) { return e.node != nullptr; });
    const auto victim = std::ranges::min_element(stored, {}, [&](const Entry& entry) {
      return std::pair(entry.successors < kTurnCheckpoints, Worth(entry));
    });
    if (victim == stored.end()) return std::nullopt;
    Evict(*victim->node);
  }
  return TakeFrom(free_);
}

void CheckpointPool::Insert(int index, PrefixNode& parent, TokenSpan tail, bool opens_turn) {
  Entry added = {.opens_turn = opens_turn, .used_at = ++clock_};
  for (PrefixNode* earlier : PrefixTree::CheckpointsUpTo(parent, tail)) {
    Entry& entry = entries_[earlier->location.index];
    if (earlier->end == parent.end + std::ssize(tail)) {
      added.opens_turn |= entry.opens_turn;
      Evict(*earlier);
    } else if (entry.opens_turn && !opens_turn) {
      entry.used_at = clock_;
    } else {
      entry.opens_turn = false;
      ++entry.successors;
    }
  }
  added.node =
      &PrefixTree::Insert(parent, PrefixNode::Kind::kCheckpoint, tail, {Place::kRam, index});
  entries_[index] = added;
}

void CheckpointPool::NoteUse(const PrefixNode& checkpoint) {
  Entry& entry = entries_[checkpoint.location.index];
  entry.successors = 0;
  entry.used_at = ++clock_;
}

void CheckpointPool::Evict(PrefixNode& checkpoint) {
  entries_[checkpoint.location.index] = {};
  Free(checkpoint.location.index);
  tree_.Remove(checkpoint);
}

}  // namespace yoke

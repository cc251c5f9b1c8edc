#include "coordinator/prefix_cache/checkpoint_pool.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "coordinator/prefix_cache/free_list.h"

namespace yoke {

CheckpointPool::CheckpointPool(PrefixTree& tree, int capacity)
    : tree_(tree), entries_(capacity), free_(FreeList(capacity)) {}

// So short side requests make way for each other, and not a long conversation for them. Even the
// shortest prompt takes about as long as a page's.
double CheckpointPool::Worth(const Entry& entry) const {
  const auto age = static_cast<double>(clock_ - entry.used_at);
  return age == 0 ? HUGE_VAL : (entry.node->end + kPageTokens) / (age * age);
}

std::optional<int> CheckpointPool::Reserve() {
  if (!free_.empty()) return TakeFrom(free_);
  std::vector<Entry> stored = entries_;
  std::erase_if(stored, [](const Entry& entry) { return entry.node == nullptr; });
  // A next turn resumes at the end of the last reply, or else where the last turn opened.
  const auto unprotected = std::ranges::partition(stored, [](const Entry& entry) {
    return entry.is_continued && (entry.successors == 0 || entry.opens_turn);
  });
  std::ranges::sort(stored.begin(), unprotected.begin(), std::greater(), &Entry::used_at);
  const auto first =
      stored.begin() + std::min(unprotected.begin() - stored.begin(), std::ssize(entries_) / 3);
  const auto victim = std::ranges::min_element(first, stored.end(), {}, [&](const Entry& entry) {
    return std::pair(!IsSuperseded(*entry.node), Worth(entry));
  });
  if (victim == stored.end()) return std::nullopt;
  Evict(*victim->node);
  return TakeFrom(free_);
}

PrefixNode& CheckpointPool::Insert(int index, PrefixNode& parent, TokenSpan tail,
                                   const ImageHashes& images, bool opens_turn) {
  Entry added = {.opens_turn = opens_turn, .used_at = ++clock_};
  for (PrefixNode* earlier : PrefixTree::CheckpointsUpTo(parent, tail)) {
    Entry& entry = entries_[earlier->location.index];
    added.is_continued |= entry.is_continued;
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
      &tree_.Insert(parent, PrefixNode::Kind::kCheckpoint, tail, images, {Place::kRam, index});
  entries_[index] = added;
  return *added.node;
}

void CheckpointPool::NoteUse(const PrefixNode& checkpoint) {
  Entry& entry = entries_[checkpoint.location.index];
  entry.successors = 0;
  entry.used_at = ++clock_;
  // To resume before any user's message, as after a system prompt, continues no conversation.
  for (const PrefixNode* node :
       PrefixTree::CheckpointsUpTo(*checkpoint.parent, checkpoint.tokens)) {
    if (Entry& earlier = entries_[node->location.index]; earlier.opens_turn) {
      earlier.is_continued = entry.is_continued = true;
    }
  }
}

void CheckpointPool::Evict(PrefixNode& checkpoint) {
  entries_[checkpoint.location.index] = {};
  Free(checkpoint.location.index);
  tree_.Remove(checkpoint);
}

}  // namespace yoke

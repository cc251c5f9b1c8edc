// The RAM that holds checkpoints of recurrent state, and which of them to evict.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "common/base/op_limits.h"
#include "coordinator/prefix_cache/prefix_tree.h"

namespace yoke {

// A turn leaves up to so many checkpoints, any of which the next turn may need.
inline constexpr int kTurnCheckpoints = kMaxPromptCheckpoints + 1;

// The first to go are those that several later ones of their conversation have superseded without
// using them, and then those with the fewest tokens for their age. The one that opens a
// conversation's last turn stays as young as the conversation's newest. Up to a third of the room
// protects the latest conversations that have been continued from one-off side requests.
class CheckpointPool {
 public:
  CheckpointPool(PrefixTree& tree, int capacity);

  // An index for a state whose tokens may not be known yet. None if all are reserved already.
  std::optional<int> Reserve();
  // One of these two ends a reservation. The state is the one after `parent` and then `tail`.
  PrefixNode& Insert(int index, PrefixNode& parent, TokenSpan tail, const ImageHashes& images,
                     bool opens_turn);
  void Free(int index) { free_.push_back(index); }

  bool IsSuperseded(const PrefixNode& checkpoint) const {
    return entries_[checkpoint.location.index].successors >= kTurnCheckpoints;
  }
  void NoteUse(const PrefixNode& checkpoint);
  void Evict(PrefixNode& checkpoint);

 private:
  struct Entry {
    PrefixNode* node = nullptr;  // Null while the index is free or reserved.
    bool opens_turn = false;
    bool is_continued = false;  // Its conversation has had more than one request.
    int successors = 0;         // Since it was last used.
    int64_t used_at = 0;
  };

  double Worth(const Entry& entry) const;

  PrefixTree& tree_;
  std::vector<Entry> entries_;
  std::vector<int> free_;
  int64_t clock_ = 0;
};

}  // namespace yoke

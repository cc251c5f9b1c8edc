// Checkpoints of the state that some models keep beside their KV pages. Such a model can take up a
// sequence only where there is one.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "proto/step.pb.h"

namespace yoke {

// A checkpoint lies in RAM, and is known by the tokens that led to it. When room is short, the
// first to go are those that several later ones of their conversation have left behind unused, and
// then those with the fewest tokens for their age. The one that opens a conversation's last turn
// stays as young as its newest.
//
// Saves and loads take effect at once, like those of PageCache, and reach the ranks with the next
// step, before its rows run.
class StateKeeper {
 public:
  using Tokens = std::span<const int32_t>;

  // The sequences have slots 0 to `slots` - 1.
  StateKeeper(int slots, int checkpoints) : slots_(slots), checkpoints_(checkpoints) {}

  bool has_room() const { return !checkpoints_.empty(); }

  // The length of the longest start of `tokens` that has a checkpoint, or 0.
  int Find(Tokens tokens) const;

  // Gives `slot` the state after `tokens`, which Find has found or which are none.
  void Load(Tokens tokens, int slot);

  // Keeps the state that the slot has now, if there is room. Name must follow.
  std::optional<int> Save(int slot);
  // With no tokens, the checkpoint is dropped.
  void Name(int checkpoint, Tokens tokens, bool opens_turn = false);

  // Has the state after `tokens` kept, if the step has room for another mark. They must end within
  // `chunk`, and after its other marks.
  void Mark(Tokens tokens, internal::Chunk& chunk, bool opens_turn = false);

  // Has the state after each row of `window` but the last kept in a spare slot, and if it `follows`
  // another, the state before it too. Of those, the last kMaxMarks stay until EndWindows.
  void MarkEachRow(internal::Chunk& window, bool follows);
  // Gives `slot` the state after the row at `position`, which is one of those.
  void Rewind(int slot, int position);
  // Precedes any other mark.
  void EndWindows();

  void Free(int slot) { freed_.insert(slot); }

  // Completes a step that will be sent.
  void Finish(internal::Step& step);

 private:
  struct Checkpoint {
    std::vector<int32_t> tokens;  // None if it is free, or not yet named.
    bool awaits_name = false;
    bool opens_turn = false;
    int successors = 0;  // Since it was last used.
    int64_t used_at = 0;
  };

  struct Marked {
    int slot;
    std::vector<int32_t> tokens;
    bool opens_turn;
  };

  std::optional<int> Longest(Tokens tokens) const;
  double Worth(const Checkpoint& checkpoint) const;
  void AddCopy(internal::PageCopy::Kind kind, int from, int to);
  int AddMark(int rows, int spare, internal::Chunk& chunk);  // Returns the spare slot.
  int SpareOf(int position) const;

  const int slots_;
  std::vector<Checkpoint> checkpoints_;
  int64_t clock_ = 0;
  int first_window_position_ = 0;
  int window_slots_ = 0;
  // For the next step.
  std::vector<internal::PageCopy> copies_;
  std::set<int> freed_;
  std::vector<Marked> marked_;
  int spare_slots_used_ = 0;
};

}  // namespace yoke

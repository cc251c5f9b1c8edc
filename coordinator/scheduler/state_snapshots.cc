#include "coordinator/scheduler/state_snapshots.h"

#include <algorithm>

#include "common/base/op_limits.h"
#include "coordinator/prefix_cache/copies.h"

namespace yoke {

std::optional<int> StateSnapshots::Capture(int rows, internal::Chunk& chunk) {
  if (rows == chunk.rows()) return chunk.slot();
  if (captures_ == kMaxPromptCheckpoints) return std::nullopt;
  AddCheckpoint(rows, first_ + captures_, chunk);
  return first_ + captures_++;
}

void StateSnapshots::EndCaptures() {
  while (captures_ > 0) freed_.insert(first_ + --captures_);
}

void StateSnapshots::CaptureEachRow(internal::Chunk& batch, bool follows) {
  const int slot = batch.slot();
  const int position = batch.position();
  if (follows) {
    Copy(slot, SlotFor(slot, position - 1));
  } else {
    origins_[slot] = position;
    for (const internal::Chunk& other : next_step_.chunks()) {
      origins_[slot] -= other.checkpoints_size();
    }
  }
  for (int rows = 1; rows < batch.rows(); ++rows) {
    AddCheckpoint(rows, SlotFor(slot, position + rows - 1), batch);
  }
  const int captured = position + batch.rows() - 1 - origins_[slot];
  verification_slots_ = std::clamp(captured, verification_slots_, kMaxStepCheckpoints);
}

void StateSnapshots::RollBack(int slot, int position) { Copy(SlotFor(slot, position), slot); }

void StateSnapshots::EndVerification() {
  while (verification_slots_ > 0) freed_.insert(first_ + --verification_slots_);
}

int StateSnapshots::SlotFor(int slot, int position) const {
  return first_ + (position - origins_.at(slot)) % kMaxStepCheckpoints;
}

void StateSnapshots::AddCheckpoint(int rows, int slot, internal::Chunk& chunk) {
  internal::Checkpoint& checkpoint = *chunk.add_checkpoints();
  checkpoint.set_rows(rows);
  checkpoint.set_slot(slot);
  freed_.erase(slot);
}

void StateSnapshots::Copy(int from, int to) {
  *next_step_.add_state_copies() = CopyBetween({Place::kVram, from}, {Place::kVram, to});
}

}  // namespace yoke

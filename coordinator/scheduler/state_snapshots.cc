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
  const int position = batch.position();
  if (follows) {
    Copy(batch.slot(), SlotFor(position - 1));
  } else {
    first_verified_position_ = position;
  }
  for (int rows = 1; rows < batch.rows(); ++rows)
    AddCheckpoint(rows, SlotFor(position + rows - 1), batch);
  const int captured = position + batch.rows() - 1 - first_verified_position_;
  verification_slots_ = std::clamp(captured, verification_slots_, kMaxStepCheckpoints);
}

void StateSnapshots::RollBack(int slot, int position) { Copy(SlotFor(position), slot); }

void StateSnapshots::EndVerification() {
  while (verification_slots_ > 0) freed_.insert(first_ + --verification_slots_);
}

int StateSnapshots::SlotFor(int position) const {
  return first_ + (position - first_verified_position_) % kMaxStepCheckpoints;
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

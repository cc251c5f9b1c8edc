// The slots after the sequences' own, in which a step leaves the recurrent state of a row inside a
// chunk: for a checkpoint, or to roll back to when a draft token is rejected.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "proto/step.pb.h"

namespace yoke {

class StateSnapshots {
 public:
  // Copies are added to `next_step`, and slots that fall out of use to `freed`.
  StateSnapshots(int first, internal::Step& next_step, std::set<int>& freed)
      : first_(first), next_step_(next_step), freed_(freed) {}

  // The slot that will hold the state after `rows` of `chunk`, or none if the step has no more.
  // Calls for one chunk must come in ascending order.
  std::optional<int> Capture(int rows, internal::Chunk& chunk);
  // After the step has been sent. The next step's copies can still read those slots.
  void EndCaptures();

  // Keeps the state after each row of a verify batch but the last, and if it `follows` another, the
  // state before it too. Of those, the last kMaxStepCheckpoints stay until EndVerification. The
  // step's other verify batches must be in it already.
  void CaptureEachRow(internal::Chunk& batch, bool follows);
  // Gives `slot` the state after the row at `position`, which is one of those.
  void RollBack(int slot, int position);
  // Must precede Capture.
  void EndVerification();

 private:
  int SlotFor(int slot, int position) const;
  void AddCheckpoint(int rows, int slot, internal::Chunk& chunk);
  void Copy(int from, int to);

  const int first_;
  internal::Step& next_step_;
  std::set<int>& freed_;
  int captures_ = 0;
  // By a sequence's slot, the position whose state would lie in the first of these slots.
  std::map<int, int> origins_;
  int verification_slots_ = 0;
};

}  // namespace yoke

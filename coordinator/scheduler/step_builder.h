// Keeps account of the ranks' slots, KV pages and recurrent state, and writes each decision of the
// scheduler into the next step. It makes none itself.
#pragma once

#include <set>
#include <utility>
#include <vector>

#include "coordinator/scheduler/open_request.h"
#include "coordinator/scheduler/state_snapshots.h"

namespace yoke {

// The ranks run steps in order, so a slot or a page may go to another request while steps that use
// it are still in flight. A request must stay at its address until it waits again.
class StepBuilder {
 public:
  // `disk` may be null.
  StepBuilder(const SchedulerLimits& limits, DiskCache* disk);
  StepBuilder(const StepBuilder&) = delete;
  StepBuilder& operator=(const StepBuilder&) = delete;

  const RequestList& running() const { return running_; }
  bool has_free_slot() const { return !free_slots_.empty(); }
  bool has_draining_requests() const { return draining_ > 0; }
  int available_pages() const { return cache_.available_pages(); }

  // Whether there are a slot and pages for a waiting sequence.
  bool CanAdmit(const Sequence& sequence) const;
  // Whether a running prompt is about to put more of that sequence into the prefix cache.
  bool AwaitsSharedPrefix(const Sequence& sequence) const;
  // Returns the rows that it takes from memory. If the disk has more, a restore starts.
  int Admit(OpenRequest& request);

  // Whether a running request is being restored. It must get no rows meanwhile.
  bool is_restoring() const;
  // Imports what has been read for it. Returns the rows that it has gained, once it is done.
  int AdvanceRestore(OpenRequest& request);
  // Exports nodes that the disk lacks. See DiskCache::MayWrite.
  void ExportNodes(bool is_urgent);
  int64_t unexported_nodes() const;
  // The next step's. They must be kept until it is done.
  bool has_transfers() const { return !transfers_.empty(); }
  Transfers TakeTransfers() { return std::exchange(transfers_, {}); }

  // These three are for running requests, which must have pages available for the rows.
  const internal::Chunk& AddRows(OpenRequest& request, int rows);
  const internal::Chunk& AddVerifyBatch(OpenRequest& request, TokenSpan draft_tokens);
  void AddMtpDraft(OpenRequest& request, int depth);  // All of a step have one depth.

  // After a rejected draft token, brings the recurrent state back to the sequence's last row.
  void RollBack(const OpenRequest& request);
  // Must come between a verify batch and other rows.
  void EndVerification() { snapshots_.EndVerification(); }

  const internal::Step& next_step() const { return next_step_; }
  // Completes the step. What it computes is in the prefix cache for all later ones.
  internal::Step TakeStep();

  // These two are for requests without rows in the next step.
  // Makes a running request drain, and keeps its state for a checkpoint if `saves_state`.
  void ReleaseSlot(OpenRequest& request, bool saves_state);
  // Makes a draining request wait, and leaves what it has computed in the prefix cache.
  void ReleasePages(OpenRequest& request);

 private:
  // A checkpoint whose state the next step leaves in `slot`.
  struct Capture {
    OpenRequest* request;
    PlannedCheckpoint checkpoint;
    int slot;
  };

  const internal::Chunk& AddChunk(OpenRequest& request, internal::Chunk chunk);

  const SchedulerLimits& limits_;
  DiskCache* const disk_;
  internal::Step next_step_;
  Transfers transfers_;
  std::set<int> freed_slots_;  // Since the last step.
  std::vector<Capture> captures_;
  std::vector<int> free_slots_;
  RequestList running_;
  int draining_ = 0;
  PrefixCache cache_;
  StateSnapshots snapshots_;
};

}  // namespace yoke

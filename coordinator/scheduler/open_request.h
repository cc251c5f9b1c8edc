// All that the scheduler keeps of a request, from its arrival to its end.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/base/op_limits.h"
#include "coordinator/prefix_cache/disk/restore.h"
#include "coordinator/prefix_cache/prefix_cache.h"
#include "coordinator/scheduler/checkpoint_plan.h"
#include "coordinator/scheduler/sequence.h"
#include "coordinator/scheduler/status.h"
#include "coordinator/scheduler/suspicion.h"
#include "coordinator/speculation/speculator.h"

namespace yoke {

enum class Phase : uint8_t {
  kWaiting,
  kRunning,
  // It has given up its slot, but keeps its pages until the tokens in flight have come back, since
  // the prefix cache must know what the pages hold.
  kDraining,
};

// What a request has on the ranks. Only StepBuilder changes it.
struct Allocation {
  Phase phase = Phase::kWaiting;
  int slot = 0;  // While it runs.
  PageTable pages;
  std::vector<PlannedCheckpoint> checkpoints;  // Those yet to be taken, in their order.
  std::optional<int> saved_state;              // That it left its slot with.
  std::unique_ptr<Restore> restore;  // While it runs, until its prefix has come from disk.
};

struct OpenRequest {
  Phase phase() const { return allocation.phase; }
  // Whether its next row is the first of a page that it does not have.
  bool needs_page() const { return sequence.rows_sent() == allocation.pages.size() * kPageTokens; }

  const RequestId id;
  Sequence sequence;
  Allocation allocation;

  int64_t queued_at = 0;  // By RequestQueue's clock.
  bool is_paused = false;
  Suspicion suspicion;
  double mask_seconds = 0;  // Of its last mask.
  DraftSources drafts;
  RequestSummary summary;
};

// Oldest first.
using RequestList = std::vector<OpenRequest*>;

}  // namespace yoke

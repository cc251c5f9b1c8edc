// What the scheduler tells of its work.
#pragma once

#include <cstdint>
#include <optional>

#include "coordinator/prefix_cache/disk/disk_use.h"
#include "coordinator/scheduler/request.h"
#include "coordinator/speculation/draft.h"
#include "proto/plan.pb.h"

namespace yoke {

// What was read from the expert tiers, and how the last prompt ran.
struct TierUse {
  v1::ExpertTraffic traffic;
  v1::PromptPath path = v1::PROMPT_PATH_UNSPECIFIED;
  int chunk_rows = 0;
};

// Of a request that has ended. Its traffic is all that of the steps in which it had rows.
struct RequestSummary {
  RequestId id = 0;
  int prompt_tokens = 0;  // Computed.
  int generated_tokens = 0;
  TierUse tiers;
};

struct SchedulerStatus {
  int running = 0;
  int queued = 0;
  int paused = 0;  // Of those two.
  int kv_pages_used = 0;
  // Totals since the start.
  int64_t steps = 0;
  int64_t prompt_tokens = 0;  // Computed, so what a preempted request lost counts again.
  int64_t cached_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
  TierUse tiers;
  DraftUse drafts;
  std::optional<DiskUse> disk;
};

}  // namespace yoke

// The sizes within which the scheduler works.
#pragma once

#include "coordinator/speculation/draft.h"
#include "proto/plan.pb.h"

namespace yoke {

struct SchedulerLimits {
  // The plan's sizes, and the run-ahead that suits its devices.
  static SchedulerLimits For(const v1::Plan& plan);

  int vocabulary = 0;
  int context = 0;
  int slots = 0;
  int kv_pages = 0;  // In VRAM: enough for one whole context.
  int ram_pages = 0;
  int idle_pages = 0;      // The most that stay in VRAM in the long run, or 0 for all.
  bool has_state = false;  // Whether the model has recurrent state beside its KV pages.
  int checkpoints = 0;     // Of that state, in RAM.
  int step_rows = 0;       // No fewer than `slots`.
  int prefill_rows_beside_decoding = 0;
  // The most steps that are sent but not reported, and the most of those with prefill chunks.
  int steps_ahead = 1;
  int prefill_steps_ahead = 1;
  // Pipeline stages, which can each work on another step. They raise both of those limits.
  int stages = 1;
  int fewest_pipelined_rows = 1;  // No prompt is cut finer than this to occupy the stages.
  bool reuses_prefixes = true;
  DraftLimits drafts;
};

}  // namespace yoke

#include "coordinator/scheduler/limits.h"

#include <algorithm>

#include "common/base/op_limits.h"
#include "common/model/flow.h"
#include "coordinator/scheduler/pipelining.h"

namespace yoke {

SchedulerLimits SchedulerLimits::For(const v1::Plan& plan) {
  SchedulerLimits limits{.context = plan.context(),
                         .slots = plan.parallel(),
                         .kv_pages = plan.kv_pages(),
                         .ram_pages = plan.parked_pages(),
                         .idle_pages = plan.idle_pages(),
                         .has_state = plan.has_state(),
                         .checkpoints = plan.parked_states(),
                         .step_rows = plan.step_rows()};
  for (const v1::RankPlan& rank : plan.ranks()) {
    limits.vocabulary = std::max(limits.vocabulary, rank.vocabulary().end());
  }
  // A GPU's decode step is as short as a delay in waking the coordinator, so two wait behind it. A
  // CPU's steps are long, and each one that was sent past a stop or a cancellation is wasted.
  const bool on_gpus = plan.ranks(0).gpu() >= 0;
  limits.steps_ahead = on_gpus ? 3 : 2;
  limits.prefill_steps_ahead = on_gpus ? 2 : 1;
  // Decoding streams pause for a whole chunk, but smaller chunks would leave each expert few rows.
  limits.prefill_rows_beside_decoding = on_gpus ? 2048 : 128;
  limits.stages = FlowOf(plan).stages;
  limits.fewest_pipelined_rows = FewestPipelinedRows(on_gpus);
  // On a GPU, a cached prefix would change the kernels that compute the rest.
  limits.reuses_prefixes = !plan.exact() || (!on_gpus && plan.own_rows() == 0);
  if (plan.speculate() == "on" || plan.speculate() == "auto") {
    // Two verify batches in flight share the spare slots.
    const int rows = limits.has_state && limits.stages > 1 ? kMaxVerifyRows / 2 : kMaxVerifyRows;
    const int step_rows = plan.own_rows() > 0 ? plan.own_rows() : plan.step_rows();
    limits.drafts = {std::min(rows, step_rows) - 1, plan.speculate() == "on",
                     !plan.draft_head().empty() && step_rows >= kMaxVerifyRows,
                     step_rows >= kMaxVerifyStepRows ? kMaxDraftSequences : 1};
  }
  return limits;
}

}  // namespace yoke

#include "coordinator/scheduler/prefill_planner.h"

#include <algorithm>

#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"
#include "coordinator/scheduler/pipelining.h"

namespace yoke {

int PrefillPlanner::Budget(int decode_rows) const {
  const int rows = limits_.step_rows - decode_rows;
  return decode_rows > 0 ? std::min(rows, limits_.prefill_rows_beside_decoding) : rows;
}

PrefillPlanner::Plan PrefillPlanner::Divide(const RequestList& running, int decode_rows) {
  const auto rows_ready = [](const OpenRequest* r) { return r->sequence.prefill_rows_ready(); };
  RequestList prompts = running;
  std::erase_if(prompts, [](const OpenRequest* r) { return r->sequence.is_decoding(); });
  const auto first_ready = std::ranges::find_if(prompts, rows_ready);
  if (first_ready == prompts.end()) return {};
  const OpenRequest* oldest = *first_ready;

  Plan plan;
  int budget = Budget(decode_rows);
  if (paths_.has_options()) {
    plan = ChoosePath(prompts, decode_rows);
    budget = plan.chunk_rows;
  } else if (limits_.stages > 1) {
    budget = std::min(budget, PipelinedRows(oldest->sequence.known_rows(), limits_.stages,
                                            limits_.fewest_pipelined_rows));
  }
  int promised = std::min(DivideUp(budget, 2), rows_ready(oldest));
  std::ranges::stable_sort(prompts, {}, rows_ready);
  for (OpenRequest* request : prompts) {
    if (request == oldest) promised = 0;
    const int rows = std::min(rows_ready(request), budget - promised);
    if (rows > 0) plan.chunks.emplace_back(request, rows);
    budget -= rows;
  }
  return plan;
}

// The start or the end of decoding beside the prompts changes the budget, and so the choice too.
PrefillPlanner::Plan PrefillPlanner::ChoosePath(const RequestList& prompts, int decode_rows) {
  constexpr int kShortPrefix = 4096;
  const bool is_beside_decoding = decode_rows > 0;
  if (trial_ == nullptr || trial_->is_beside_decoding != is_beside_decoding) {
    int tokens = 0;
    int longest_prefix = 0;
    for (const OpenRequest* request : prompts) {
      tokens += std::min(request->sequence.prefill_rows_left(), limits_.context - tokens);
      longest_prefix = std::max(longest_prefix, request->sequence.rows_sent());
    }
    trial_ = std::make_shared<PathTrial>(
        PathTrial{paths_.Choose(tokens, Budget(decode_rows), decode_rows), is_beside_decoding,
                  longest_prefix <= kShortPrefix});
  }
  const PathChooser::Choice& choice = trial_->choice;
  const int rows = std::clamp(choice.most_rows - decode_rows, 0, choice.chunk_rows);
  const bool is_tiny = decode_rows + choice.tokens <= kMostRowsWithoutWaves;
  if (rows < choice.chunk_rows || is_tiny) trial_->is_representative = false;
  return {.trial = trial_, .path = is_tiny ? v1::PROMPT_PATH_CPU : choice.path, .chunk_rows = rows};
}

void PrefillPlanner::Learn(PathTrial& trial, int rows, double seconds) {
  trial.reported_rows += rows;
  trial.seconds += seconds;
  if (trial.is_representative && trial.reported_rows == trial.choice.tokens) {
    paths_.Learn(trial.choice, trial.seconds);
  }
}

}  // namespace yoke

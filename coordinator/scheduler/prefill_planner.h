// Chunked prefill: divides a step's rows among the prompts, and chooses their prompt path.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "coordinator/scheduler/open_request.h"
#include "coordinator/scheduler/path_chooser.h"

namespace yoke {

// One choice of path, for all the prompts that were under way when it was made.
struct PathTrial {
  PathChooser::Choice choice;
  bool is_beside_decoding = false;
  bool is_representative = true;  // Nothing but the path has a part in its time.
  int reported_rows = 0;
  double seconds = 0;
};

// The oldest prompt is sure of half of the rows, and the rest go to those nearest their end, so a
// short request overtakes a long one.
class PrefillPlanner {
 public:
  struct Plan {
    std::vector<std::pair<OpenRequest*, int>> chunks;  // With their rows.
    // These are set only if the plan has prompt options.
    std::shared_ptr<PathTrial> trial;
    v1::PromptPath path = v1::PROMPT_PATH_UNSPECIFIED;
    int chunk_rows = 0;
  };

  PrefillPlanner(const SchedulerLimits& limits, std::vector<v1::PromptOption> options)
      : limits_(limits), paths_(std::move(options)) {}

  // The most prefill rows in a step that has `decode_rows` too.
  int Budget(int decode_rows) const;
  Plan Divide(const RequestList& running, int decode_rows);

  // A step has one path, so each admission makes the next step choose anew for all prompts.
  void NoteAdmission() { trial_ = nullptr; }
  // Takes the time of a step with `rows` prefill rows.
  void Learn(PathTrial& trial, int rows, double seconds);

 private:
  Plan ChoosePath(const RequestList& prompts, int decode_rows);

  const SchedulerLimits& limits_;
  PathChooser paths_;
  std::shared_ptr<PathTrial> trial_;
};

}  // namespace yoke

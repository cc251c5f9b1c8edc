// Decides what a sequence that decodes alone does next: a plain step, a draft by the head, or a
// window that verifies guesses.
#pragma once

#include <vector>

#include "coordinator/scheduler/context_drafter.h"
#include "coordinator/scheduler/head_drafter.h"
#include "coordinator/scheduler/sequence.h"
#include "coordinator/scheduler/status.h"
#include "coordinator/scheduler/window_sizer.h"

namespace yoke {

struct DraftLimits {
  int tokens = 0;  // The most in a window, or 0 for no drafts.
  bool at_a_loss = false;
  bool has_head = false;
};

class Speculator {
 public:
  // At most one of the two is set.
  struct Move {
    int head_tokens = 0;
    std::vector<int32_t> guesses;

    bool is_plain() const { return head_tokens == 0 && guesses.empty(); }
  };

  // A window or a plain step that has been reported.
  struct Outcome {
    int guesses = 0;
    int tokens = 0;  // That the sequence gained.
    bool overlapped = false;
  };

  Speculator(const DraftLimits& limits, int stages, bool has_state);

  // For when no guesses are in flight. `context` is the sequence's own.
  Move Open(const Sequence& sequence, ContextDrafter& context);

  // The guesses of a window that takes those in flight to be right, if they are likely to be.
  std::vector<int32_t> FollowUp(const Sequence& sequence, ContextDrafter& context);

  void TakeDraft(const Sequence& sequence, const internal::StepReport& report, DraftUse& use);
  void Learn(const internal::StepReport& report, const Outcome& outcome, DraftUse& use);

  // The next lone sequence may be another.
  void Interrupt() { head_.Forget(); }

 private:
  bool IsLikely(std::span<const double> chances) const;
  int HeadTokens(const Sequence& sequence, int window_tokens) const;

  const DraftLimits limits_;
  const int stages_;
  const bool has_state_;
  WindowSizer sizer_;
  HeadDrafter head_;
  bool follows_head_ = false;
};

}  // namespace yoke

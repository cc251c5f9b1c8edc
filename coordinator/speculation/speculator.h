// Speculative decoding. Decides what a sequence that decodes alone does next: a plain decode step,
// a draft by the MTP head, or a verify batch of draft tokens.
#pragma once

#include <span>
#include <vector>

#include "coordinator/speculation/draft_sizer.h"
#include "coordinator/speculation/mtp_drafter.h"
#include "coordinator/speculation/ngram_drafter.h"

namespace yoke {

class Speculator {
 public:
  // The sequence to draft for.
  struct Target {
    std::span<const int32_t> tokens;
    std::span<const int32_t> unverified;  // The draft tokens in flight, which follow `tokens`.
    int most_rows = 0;                    // Of its next verify batch.
    bool awaits_outputs = false;
    NgramDrafter& ngrams;  // Its own.
  };

  // At most one of the two is set.
  struct Proposal {
    int mtp_tokens = 0;                 // For the head to draft.
    std::vector<int32_t> draft_tokens;  // To verify.

    bool is_plain() const { return mtp_tokens == 0 && draft_tokens.empty(); }
  };

  // Of a verify batch or a plain decode step.
  struct Outcome {
    int draft_tokens = 0;
    int gained_tokens = 0;
    bool overlapped = false;  // With another step, so that its time is not its own.
    bool is_constrained = false;
  };

  Speculator(const DraftLimits& limits, int stages, bool has_state);

  // For when no draft tokens are in flight.
  Proposal Propose(const Target& target);
  // For an idle pipeline stage: the draft tokens that follow those in flight, if all of those are
  // likely to be accepted.
  std::vector<int32_t> ProposeFollowUp(const Target& target);

  // Takes the report of a step in which the head has drafted after `tokens`.
  void TakeMtpDraft(std::span<const int32_t> tokens, const internal::StepReport& report);
  void Learn(const internal::StepReport& report, const Outcome& outcome);

  // The next target may be another sequence.
  void Interrupt() { mtp_.Forget(); }

  const DraftUse& use() const { return use_; }

 private:
  bool IsLikely(std::span<const double> chances) const;
  int MtpTokens(const Target& target, int verified_tokens) const;

  const DraftLimits limits_;
  const int stages_;
  const bool has_state_;
  DraftSizer sizer_;
  MtpDrafter mtp_;
  bool follows_mtp_ = false;
  DraftUse use_;
};

}  // namespace yoke

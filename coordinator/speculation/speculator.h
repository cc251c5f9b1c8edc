// Speculative decoding. Decides what a few sequences that decode together do next: a plain decode
// step, a draft by the MTP head, or a step that verifies draft tokens.
#pragma once

#include <span>
#include <vector>

#include "coordinator/speculation/draft_sizer.h"
#include "coordinator/speculation/mtp_drafter.h"
#include "coordinator/speculation/ngram_drafter.h"

namespace yoke {

// What each sequence keeps of its own drafts.
struct DraftSources {
  NgramDrafter ngrams;
  MtpDraft mtp;
  bool follows_mtp = false;  // Its last proposal did.
};

class Speculator {
 public:
  // A sequence to draft for.
  struct Target {
    std::span<const int32_t> tokens;
    std::span<const int32_t> unverified;  // The draft tokens in flight, which follow `tokens`.
    int most_rows = 0;                    // Of its next verify batch.
    bool awaits_outputs = false;
    DraftSources& sources;
  };

  // At most one of the two is set.
  struct Proposal {
    int mtp_depth = 0;                         // Tokens to draft for each target that has room.
    std::vector<std::vector<int32_t>> drafts;  // To verify, by target. Some may be empty.

    bool is_plain() const { return mtp_depth == 0 && drafts.empty(); }
  };

  // Of a verify step or a plain decode step.
  struct Outcome {
    int sequences = 0;
    int draft_tokens = 0;
    int accepted_tokens = 0;
    int gained_tokens = 0;
    bool overlapped = false;  // With another step, so that its time is not its own.
    bool is_constrained = false;
  };

  Speculator(const DraftLimits& limits, int stages, bool has_state);

  // For when no draft tokens are in flight. There are from one to `limits.sequences` targets.
  Proposal Propose(std::span<const Target> targets);
  // For an idle pipeline stage: the draft tokens that follow those in flight, if all of those are
  // likely to be accepted.
  std::vector<int32_t> ProposeFollowUp(const Target& target);

  void LearnDrafting(const internal::StepReport& report, int sequences, int depth);
  void Learn(const internal::StepReport& report, const Outcome& outcome);

  const DraftUse& use() const { return use_; }

 private:
  DraftSizer& SizerFor(size_t sequences) { return sizers_[sequences - 1]; }
  int RoomOf(const Target& target) const;
  bool IsLikely(std::span<const double> chances) const;
  DraftSizer::Choice ChooseToDraft(std::span<const Target> targets);
  int MtpDepth(const Target& target, int verified_tokens) const;

  const DraftLimits limits_;
  const int stages_;
  const bool has_state_;
  std::vector<DraftSizer> sizers_;
  MtpDrafter mtp_;
  DraftUse use_;
};

}  // namespace yoke

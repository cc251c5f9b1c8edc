// The token masks of a constrained reply: for its next token, and after each token of a draft.
#pragma once

#include <deque>
#include <optional>
#include <span>

#include "coordinator/scheduler/token_mask.h"
#include "proto/step.pb.h"

namespace yoke {

class MaskTrack {
 public:
  // `constraint` has seen all of the reply but `unseen`.
  MaskTrack(std::shared_ptr<TokenConstraint> constraint, std::optional<int32_t> unseen,
            int vocabulary);

  // Whether no job is due or under way. Only then may the functions after SetStates be called.
  bool is_ready() const { return !states_.empty(); }
  // The job that is due, unless it has been taken already.
  std::optional<MaskJob> TakeJob(RequestId id);
  void SetStates(std::vector<ConstraintState> states);

  // How many of the draft's first tokens the constraint allows. The first call after a token makes
  // a job due instead, unless an earlier draft reaches beyond that token.
  std::optional<int> CountAllowed(std::span<const int32_t> draft_tokens);
  // Adds the masks for the next token, and after so many of the allowed draft tokens.
  void AddMasks(int draft_tokens, internal::Chunk& chunk) const;
  // Returns false if the mask forbids `token`. Makes a job due, unless it is the next draft token.
  bool Advance(int32_t token);

 private:
  const int words_;
  std::deque<ConstraintState> states_;  // Empty while a job is due or under way.
  std::optional<MaskJob> job_;
  bool has_tried_draft_ = false;
};

}  // namespace yoke

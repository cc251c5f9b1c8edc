#include "coordinator/scheduler/mask_track.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/base/arithmetic.h"

namespace yoke {

MaskTrack::MaskTrack(std::shared_ptr<TokenConstraint> constraint, std::optional<int32_t> unseen,
                     int vocabulary)
    : words_(DivideUp(vocabulary, 32)),
      job_({.constraint = std::move(constraint), .drawn = unseen}) {}

std::optional<MaskJob> MaskTrack::TakeJob(RequestId id) {
  if (job_) job_->id = id;
  return std::exchange(job_, std::nullopt);
}

void MaskTrack::SetStates(std::vector<ConstraintState> states) {
  for (ConstraintState& state : states) {
    state.allowed.resize(words_);
    states_.push_back(std::move(state));
  }
}

std::optional<int> MaskTrack::CountAllowed(std::span<const int32_t> draft_tokens) {
  if (states_.size() == 1 && !std::exchange(has_tried_draft_, true)) {
    job_ = {.constraint = states_.front().constraint,
            .draft_tokens = {draft_tokens.begin(), draft_tokens.end()}};
    states_.clear();
    return std::nullopt;
  }
  const auto first_other = std::ranges::mismatch(draft_tokens, states_ | std::views::drop(1), {},
                                                 {}, &ConstraintState::draft_token);
  return static_cast<int>(first_other.in1 - draft_tokens.begin());
}

void MaskTrack::AddMasks(int draft_tokens, internal::Chunk& chunk) const {
  for (int row = 0; row <= draft_tokens; ++row) {
    const std::vector<uint32_t>& allowed = states_.at(row).allowed;
    chunk.mutable_token_masks()->Add(allowed.begin(), allowed.end());
  }
}

bool MaskTrack::Advance(int32_t token) {
  if ((states_.front().allowed.at(token / 32) >> token % 32 & 1) == 0) return false;
  has_tried_draft_ = false;
  if (states_.size() > 1 && states_[1].draft_token == token) {
    states_.pop_front();
    return true;
  }
  job_ = {.constraint = states_.front().constraint, .drawn = token};
  states_.clear();
  return true;
}

}  // namespace yoke

// One request's progress: which rows have been sent, and which tokens have come back.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "coordinator/prefix_cache/prefix_tree.h"
#include "coordinator/scheduler/limits.h"
#include "coordinator/scheduler/mask_track.h"
#include "coordinator/scheduler/request.h"
#include "proto/step.pb.h"

namespace yoke {

using Outputs = std::span<const internal::OutputToken* const>;

// The row at position p gives the token at position p + 1, so the last token needs no row.
class Sequence {
 public:
  // `request` must be valid, and `limits` must outlive the sequence. `model_key` starts the hash of
  // every prefix.
  Sequence(TokenRequest request, TokenSink sink, const SchedulerLimits& limits,
           ContentHash model_key);

  const TokenRequest& request() const { return request_; }
  bool ended() const { return sink_ == nullptr; }
  int admissions() const { return admissions_; }
  // The prompt, and the drawn tokens that have come back.
  TokenSpan tokens() const { return tokens_; }
  int generated() const { return static_cast<int>(tokens_.size() - request_.prompt.size()); }
  // The position of the next token or score to report.
  int next_output() const { return next_output_; }

  int rows_sent() const { return rows_sent_; }
  bool has_rows_left() const { return rows_sent_ < final_length_ - 1; }
  bool awaits_outputs() const { return outputs_in_flight_ > 0; }
  // The rows that an admission now would run before it draws a token.
  int known_rows() const { return std::min(static_cast<int>(tokens_.size()), final_length_ - 1); }
  // Of the last admission's known rows, those not yet sent. At 0, the sequence is decoding.
  int prefill_rows_left() const { return std::max(prefill_rows_ - rows_sent_, 0); }
  // The same, less a last one that waits for its mask.
  int prefill_rows_ready() const;
  bool is_decoding() const { return prefill_rows_left() == 0; }
  // Whether it is decoding, and neither the next row's token nor its mask is still on the way.
  bool can_decode() const;

  // For the prefix cache, these two have each image's key in place of its tokens.
  // The tokens whose rows an admission now may take from the cache, since they give no output.
  SaltedPrefix reusable() const;
  // The known tokens whose rows have been sent.
  TokenSpan computed() const;
  // Whether the ranks' state is the one after computed(). It is not while tokens are on their way.
  bool is_state_known() const { return rows_sent_ <= std::ssize(tokens_) || HasHalted(); }

  // Starts again in `slot`, after `reused_rows`. No outputs may be in flight.
  internal::Admission Admit(int slot, int reused_rows);
  // Before the admission's first chunk, raises its reused rows to `rows`.
  void Reuse(int rows);
  // Marks the next `rows` rows as sent.
  internal::Chunk NextChunk(int slot, int rows);
  // Says that the step with the last chunk withholds its tokens.
  void NoteWithholding() { is_token_withheld_ = is_decoding(); }
  // Takes the outputs of the oldest chunk in flight and passes them on, perhaps with an ending.
  void Receive(Outputs outputs);
  // Takes back the rows whose outputs have not come, and awaits those no longer.
  void Rewind();
  // Does nothing if the sequence has ended.
  void End(Ending ending, absl::Status failure = absl::OkStatus());

  // The most rows of a verify batch. It leaves the last row to a plain step, which gives up the
  // slot.
  int most_verify_rows() const { return std::max(final_length_ - 2 - rows_sent_, 0); }
  // The start of a draft that may be verified, or nothing until a constraint has its masks.
  std::optional<TokenSpan> Verifiable(TokenSpan draft_tokens);
  // The draft tokens in flight, which follow tokens().
  TokenSpan unverified() const { return unverified_; }
  // Marks rows as sent, in a step that withholds its tokens: the last token's, unless a verify
  // batch is in flight, and those of `draft_tokens`. Receive rewinds at the first that is rejected.
  internal::Chunk NextVerifyBatch(int slot, TokenSpan draft_tokens);

  bool is_constrained() const { return masks_.has_value(); }
  // Whether the mask for the token after tokens(), or those of a draft, are yet to be computed.
  bool lacks_mask() const { return masks_ && !masks_->is_ready(); }
  // The job that computes them, unless that has been taken already.
  std::optional<MaskJob> TakeMaskJob(RequestId id);
  // May end the sequence.
  void SetMasks(absl::StatusOr<std::vector<ConstraintState>> states);

 private:
  TokenSpan halting_tokens() const;
  bool HasHalted() const;
  absl::Status Accept(const internal::OutputToken& output, TokenUpdate& update);
  void Deliver(TokenUpdate update);

  const SchedulerLimits& limits_;
  TokenRequest request_;
  const ContentHash salt_;
  const ImageHashes images_;
  const int final_length_;  // Of prompt and reply, unless a stop token comes first.
  std::vector<int32_t> tokens_;
  std::vector<int32_t> cache_keys_;
  std::vector<int32_t> unverified_;
  TokenSink sink_;
  int next_output_;
  int outputs_in_flight_ = 0;
  int admissions_ = 0;
  int cached_tokens_ = 0;  // At the first.
  int prefill_rows_ = 0;
  int rows_sent_ = 0;
  bool is_token_withheld_ = false;
  bool has_failed_ = false;
  std::optional<MaskTrack> masks_;
};

}  // namespace yoke

// One request's progress: which rows have been sent, and which tokens have come back.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "coordinator/scheduler/request.h"
#include "proto/step.pb.h"

namespace yoke {

// The row at position p gives the token at position p + 1, so the last token needs no row.
class Sequence {
 public:
  // `request` must be valid.
  Sequence(TokenRequest request, TokenSink sink, int vocabulary, int context, bool reuses_prefix,
           bool has_state);

  bool ended() const { return sink_ == nullptr; }
  int rows_sent() const { return rows_sent_; }
  bool has_rows_left() const { return rows_sent_ < final_length_ - 1; }
  bool awaits_outputs() const { return outputs_in_flight_ > 0; }

  // Whether the next row's token is not here yet, and the ranks lack it or the constraint needs it.
  bool awaits_token() const { return (is_token_withheld_ || constraint_) && awaits_outputs(); }

  // The rows that an admission now would run before it draws a token.
  int known_rows() const;

  // Of the last admission's rows, those not yet sent. At 0, the sequence is decoding.
  int prompt_rows_left() const;

  // The tokens whose rows an admission now may take from the cache, since they give no output.
  std::span<const int32_t> reusable() const;
  // The known tokens whose rows have been sent.
  std::span<const int32_t> computed() const;

  // Whether the ranks' state is the one after computed(). It is not while tokens are on their way.
  bool is_state_known() const { return rows_sent_ <= std::ssize(tokens_) || HasHalted(); }
  // Where a later request is likely to part from this prompt: after its last messages, which end in
  // stop tokens, or images, and before its last token. In ascending order.
  std::vector<int> Boundaries() const;
  // Whether that one of them ends the user's message which opens a turn.
  bool OpensTurnAt(int boundary) const;

  // Starts again in `slot`, after `reused_rows`. No outputs may be in flight.
  internal::Admission Admit(int slot, int reused_rows);

  // Marks the next `rows` rows as sent.
  internal::Chunk NextChunk(int slot, int rows);

  // The prompt, and the drawn tokens that have come back.
  std::span<const int32_t> tokens() const { return tokens_; }
  // The most rows of a window. It leaves the last row to a plain step, which gives up the slot. A
  // constraint's mask holds for one token only.
  int window_room() const { return constraint_ ? 0 : std::max(final_length_ - 2 - rows_sent_, 0); }
  // Those in flight. They follow tokens().
  std::span<const int32_t> guesses() const { return guesses_; }

  // Marks rows as sent, in a step that withholds its tokens: the last token's, unless a window is
  // in flight, and those of `guesses`. At the first wrong guess, Receive takes back all later rows
  // and no longer awaits their outputs.
  internal::Chunk NextWindow(int slot, std::span<const int32_t> guesses);

  // Says that the step with the last chunk withholds its tokens.
  void NoteWithholding() { is_token_withheld_ = prompt_rows_left() == 0; }

  // Takes the outputs of the oldest chunk in flight and passes them on, perhaps with an ending.
  void Receive(std::span<const internal::OutputToken* const> outputs);

  // Does nothing if the sequence has ended.
  void End(Ending ending, absl::Status failure = absl::OkStatus());

  // Whether the sequence has been admitted before.
  bool was_admitted() const { return cached_tokens_.has_value(); }

  // Drawn tokens that have come back.
  int generated() const { return static_cast<int>(tokens_.size()) - prompt_length_; }

 private:
  std::span<const int32_t> halting_tokens() const;
  bool HasHalted() const;
  void Accept(const internal::OutputToken& output, TokenUpdate& update);
  void Deliver(TokenUpdate update);

  const internal::SamplingRule rule_;
  const int prompt_length_;
  const int final_length_;  // Of prompt and reply, unless a stop token comes first.
  const std::vector<int32_t> stop_tokens_;
  const std::shared_ptr<TokenConstraint> constraint_;
  const int mask_words_;
  const bool reuses_prefix_;
  const bool has_state_;
  const bool continues_turn_;
  const std::vector<PlacedImage> images_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> keys_;  // The same, but with images' keys, for the cache to compare.
  std::vector<int32_t> guesses_;
  TokenSink sink_;
  int next_output_;  // The position of the next token to report.
  int outputs_in_flight_ = 0;
  std::optional<int> cached_tokens_;  // At the first admission.
  int prompt_rows_ = 0;
  int rows_sent_ = 0;
  bool is_token_withheld_ = false;
  bool has_failed_ = false;
};

}  // namespace yoke

#include "coordinator/scheduler/sequence.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/arithmetic.h"
#include "common/op_limits.h"
#include "common/status.h"
#include "coordinator/scheduler/prompt_images.h"

namespace yoke {
namespace {

// Below this, sampling is greedy in all but name, and logit / temperature could overflow.
constexpr float kLowestTemperature = 1e-5F;

internal::SamplingRule MakeRule(const TokenRequest& request, int vocabulary) {
  const SamplingOptions& options = request.sampling;
  const bool greedy = options.temperature < kLowestTemperature || options.top_p == 0;
  internal::SamplingRule rule;
  rule.set_repetition_penalty(options.repetition_penalty);
  rule.set_presence_penalty(options.presence_penalty);
  rule.set_frequency_penalty(options.frequency_penalty);
  for (const auto& [token, bias] : options.logit_bias) {
    internal::LogitBias& entry = *rule.add_logit_biases();
    entry.set_token(token);
    entry.set_bias(bias);
  }
  rule.set_temperature(greedy ? 0 : options.temperature);
  rule.set_top_k(greedy || options.top_k >= vocabulary ? 0 : options.top_k);
  rule.set_top_p(greedy ? 1 : options.top_p);
  rule.set_min_p(greedy ? 0 : options.min_p);
  rule.set_top_logprobs(std::min(request.top_logprobs, vocabulary));
  rule.set_seed(options.seed);
  rule.set_masked(request.constraint != nullptr);
  return rule;
}

bool IsFinite(const internal::OutputToken& output) {
  return std::isfinite(output.logprob()) &&
         std::ranges::all_of(output.top_logprobs(), [](float x) { return std::isfinite(x); });
}

ScoredToken ToScoredToken(const internal::OutputToken& output) {
  ScoredToken scored{.token = output.token(), .logprob = output.logprob()};
  for (int i = 0; i < std::min(output.top_tokens_size(), output.top_logprobs_size()); ++i) {
    scored.top.push_back({output.top_tokens(i), output.top_logprobs(i)});
  }
  return scored;
}

}  // namespace

Sequence::Sequence(TokenRequest request, TokenSink sink, int vocabulary, int context,
                   bool reuses_prefix, bool has_state)
    : rule_(MakeRule(request, vocabulary)),
      prompt_length_(static_cast<int>(request.prompt.size())),
      final_length_(prompt_length_ +
                    std::min(request.max_tokens.value_or(context), context - prompt_length_)),
      stop_tokens_(std::move(request.stop_tokens)),
      constraint_(std::move(request.constraint)),
      mask_words_(DivideUp(vocabulary, 32)),
      reuses_prefix_(reuses_prefix),
      has_state_(has_state),
      continues_turn_(request.continues_turn),
      images_(std::move(request.images)),
      tokens_(std::move(request.prompt)),
      sink_(std::move(sink)),
      next_output_(request.score_prompt ? 1 : prompt_length_) {
  if (!request.reply_so_far.empty()) {
    tokens_.insert(tokens_.end(), request.reply_so_far.begin(), request.reply_so_far.end());
    next_output_ = static_cast<int>(tokens_.size());
  }
  keys_ = WithImageKeys(tokens_, images_);
  if (next_output_ == final_length_) End(Ending::kLength);
}

int Sequence::known_rows() const {
  return std::min(static_cast<int>(tokens_.size()), final_length_ - 1);
}

int Sequence::prompt_rows_left() const { return std::max(prompt_rows_ - rows_sent_, 0); }

std::span<const int32_t> Sequence::reusable() const {
  return std::span(keys_).first(reuses_prefix_ ? next_output_ - 1 : 0);
}

// What led to a failure is not worth keeping.
std::span<const int32_t> Sequence::computed() const {
  const size_t run = tokens_.size() - (HasHalted() ? 1 : 0);
  return std::span(keys_).first(has_failed_ ? 0 : std::min<size_t>(rows_sent_, run));
}

std::span<const int32_t> Sequence::halting_tokens() const {
  return std::span(stop_tokens_)
      .first(has_state_ ? std::min<size_t>(stop_tokens_.size(), kMaxHaltingTokens) : 0);
}

bool Sequence::HasHalted() const {
  return generated() > 0 && std::ranges::count(halting_tokens(), tokens_.back()) > 0;
}

std::vector<int> Sequence::Boundaries() const {
  constexpr size_t kMost = kMaxPromptMarks - 1;
  std::vector<int> boundaries = {prompt_length_ - 1};
  for (int end = prompt_length_ - 2; end > 0 && boundaries.size() < kMost; --end) {
    const bool ends_image = keys_[end - 1] < 0 && keys_[end] >= 0;
    if (ends_image || std::ranges::count(stop_tokens_, tokens_[end - 1]) > 0)
      boundaries.push_back(end);
  }
  std::ranges::reverse(boundaries);
  return boundaries;
}

bool Sequence::OpensTurnAt(int boundary) const {
  if (continues_turn_) return false;
  const std::vector<int> boundaries = Boundaries();
  return boundary == boundaries[std::max<size_t>(boundaries.size(), 2) - 2];
}

internal::Admission Sequence::Admit(int slot, int reused_rows) {
  YOKE_CHECK(!awaits_outputs());
  prompt_rows_ = known_rows();
  rows_sent_ = reused_rows;
  if (!was_admitted()) cached_tokens_ = reused_rows;
  is_token_withheld_ = false;
  internal::Admission admission;
  admission.set_slot(slot);
  admission.mutable_tokens()->Add(tokens_.begin(), tokens_.end());
  admission.set_prompt_length(prompt_length_);
  *admission.mutable_sampling() = rule_;
  for (const int32_t token : halting_tokens()) admission.add_halting_tokens(token);
  AddImages(images_, admission);
  return admission;
}

internal::Chunk Sequence::NextChunk(int slot, int rows) {
  internal::Chunk chunk;
  chunk.set_slot(slot);
  chunk.set_position(rows_sent_);
  chunk.set_rows(rows);
  AddImages(images_, chunk);
  if (std::exchange(is_token_withheld_, false)) chunk.add_tokens(tokens_.at(rows_sent_));
  rows_sent_ += rows;
  chunk.set_outputs(std::max(rows_sent_ + 1 - (next_output_ + outputs_in_flight_), 0));
  outputs_in_flight_ += chunk.outputs();
  if (constraint_ && rows_sent_ >= std::ssize(tokens_)) {
    const std::vector<uint32_t>& allowed = constraint_->Allowed();
    chunk.mutable_allowed()->Add(allowed.begin(), allowed.end());
    chunk.mutable_allowed()->Resize(mask_words_, 0);
  }
  return chunk;
}

internal::Chunk Sequence::NextWindow(int slot, std::span<const int32_t> guesses) {
  const bool is_first = guesses_.empty();
  YOKE_CHECK(is_first != awaits_outputs());
  is_token_withheld_ = is_first;  // Guesses can only follow a given token.
  internal::Chunk chunk = NextChunk(slot, (is_first ? 1 : 0) + static_cast<int>(guesses.size()));
  chunk.mutable_tokens()->Add(guesses.begin(), guesses.end());
  guesses_.insert(guesses_.end(), guesses.begin(), guesses.end());
  return chunk;
}

// Every row draws as it would in a plain step, with the noise of its position. So a draft changes
// no token: it only lets later rows count, as long as it equals what was drawn.
void Sequence::Receive(std::span<const internal::OutputToken* const> outputs) {
  outputs_in_flight_ -= static_cast<int>(outputs.size());
  if (ended() || outputs.empty()) return;
  TokenUpdate update;
  for (const internal::OutputToken* output : outputs) {
    Accept(*output, update);
    if (!guesses_.empty() && (update.ending || output->token() != guesses_.front())) {
      guesses_.clear();
      rows_sent_ = static_cast<int>(tokens_.size()) - 1;
      outputs_in_flight_ = 0;
      break;
    }
    if (update.ending) break;
    if (!guesses_.empty()) guesses_.erase(guesses_.begin());
  }
  Deliver(std::move(update));
}

void Sequence::Accept(const internal::OutputToken& output, TokenUpdate& update) {
  if (!IsFinite(output)) {
    update.ending = Ending::kFailed;
    update.failure = absl::InternalError(absl::StrFormat(
        "the model's output for position %d is not a finite number: its weights may be damaged, or "
        "its activations overflowed",
        next_output_));
    return;
  }
  if (next_output_++ < prompt_length_) {
    update.prompt_scores.push_back(ToScoredToken(output));
  } else if (constraint_ && !constraint_->Advance(output.token())) {
    update.ending = Ending::kFailed;
    update.failure =
        absl::InternalError("the model has no token that the reply's form allows next");
  } else {
    tokens_.push_back(output.token());
    keys_.push_back(output.token());
    update.tokens.push_back(ToScoredToken(output));
    if (std::ranges::count(stop_tokens_, output.token()) > 0) update.ending = Ending::kStopToken;
  }
  if (!update.ending && next_output_ == final_length_) update.ending = Ending::kLength;
}

void Sequence::End(Ending ending, absl::Status failure) {
  if (!ended()) Deliver({.ending = ending, .failure = std::move(failure)});
}

void Sequence::Deliver(TokenUpdate update) {
  const bool last = update.ending.has_value();
  has_failed_ = update.ending == Ending::kFailed;
  update.cached_tokens = cached_tokens_.value_or(0);
  sink_(std::move(update));
  if (last) sink_ = nullptr;
}

}  // namespace yoke

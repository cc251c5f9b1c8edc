#include "coordinator/scheduler/sequence.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/op_limits.h"
#include "common/base/status.h"
#include "coordinator/scheduler/prompt_images.h"

namespace yoke {
namespace {

// Below this, sampling is greedy in all but name, and logit / temperature could overflow.
constexpr float kLowestTemperature = 1e-5F;

internal::SamplingParams MakeRule(const TokenRequest& request, int vocabulary) {
  const SamplingOptions& options = request.sampling;
  const bool greedy = options.temperature < kLowestTemperature || options.top_p == 0;
  internal::SamplingParams rule;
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
  return rule;
}

std::vector<int32_t> KnownTokens(const TokenRequest& request) {
  std::vector<int32_t> tokens = request.prompt;
  tokens.insert(tokens.end(), request.reply_so_far.begin(), request.reply_so_far.end());
  return tokens;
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

Sequence::Sequence(TokenRequest request, TokenSink sink, const SchedulerLimits& limits,
                   ContentHash model_key)
    : limits_(limits),
      request_(std::move(request)),
      salt_(model_key.Then(ContentHash::Of(request_.cache_salt))),
      images_(HashImages(request_.images)),
      final_length_(static_cast<int>(std::min<int64_t>(
          std::ssize(request_.prompt) + request_.max_tokens.value_or(limits.context),
          limits.context))),
      tokens_(KnownTokens(request_)),
      cache_keys_(WithImageKeys(tokens_, request_.images)),
      sink_(std::move(sink)),
      next_output_(request_.score_prompt && request_.reply_so_far.empty()
                       ? 1
                       : static_cast<int>(tokens_.size())) {
  if (request_.constraint != nullptr) {
    masks_.emplace(std::move(request_.constraint),
                   generated() > 0 ? std::optional(tokens_.back()) : std::nullopt,
                   limits.vocabulary);
  }
  if (next_output_ >= final_length_) End(Ending::kLength);
}

int Sequence::prefill_rows_ready() const {
  const bool waits = lacks_mask() && prefill_rows_ == std::ssize(tokens_);
  return std::max(prefill_rows_left() - (waits ? 1 : 0), 0);
}

bool Sequence::can_decode() const {
  const bool needs_last_token = is_token_withheld_ || is_constrained();
  return is_decoding() && !lacks_mask() && !(needs_last_token && awaits_outputs());
}

SaltedPrefix Sequence::reusable() const {
  return {salt_, TokenSpan(cache_keys_).first(limits_.reuses_prefixes ? next_output_ - 1 : 0),
          images_};
}

// What led to a failure is not worth keeping.
TokenSpan Sequence::computed() const {
  const size_t run = tokens_.size() - (HasHalted() ? 1 : 0);
  return TokenSpan(cache_keys_).first(has_failed_ ? 0 : std::min<size_t>(rows_sent_, run));
}

TokenSpan Sequence::halting_tokens() const {
  const TokenSpan stops = request_.stop_tokens;
  return stops.first(limits_.has_state ? std::min<size_t>(stops.size(), kMaxHaltingTokens) : 0);
}

bool Sequence::HasHalted() const {
  return generated() > 0 && std::ranges::count(halting_tokens(), tokens_.back()) > 0;
}

internal::Admission Sequence::Admit(int slot, int reused_rows) {
  YOKE_CHECK(!awaits_outputs());
  prefill_rows_ = known_rows();
  ++admissions_;
  Reuse(reused_rows);
  is_token_withheld_ = false;
  internal::Admission admission;
  admission.set_slot(slot);
  admission.mutable_tokens()->Add(tokens_.begin(), tokens_.end());
  admission.set_prompt_length(static_cast<int>(request_.prompt.size()));
  *admission.mutable_sampling() = MakeRule(request_, limits_.vocabulary);
  for (const int32_t token : halting_tokens()) admission.add_halting_tokens(token);
  AddImages(request_.images, admission);
  return admission;
}

void Sequence::Reuse(int rows) {
  rows_sent_ = rows;
  if (admissions_ == 1) cached_tokens_ = rows;
}

internal::Chunk Sequence::NextChunk(int slot, int rows) {
  internal::Chunk chunk;
  chunk.set_slot(slot);
  chunk.set_position(rows_sent_);
  chunk.set_rows(rows);
  AddImages(request_.images, chunk);
  if (std::exchange(is_token_withheld_, false)) chunk.add_tokens(tokens_.at(rows_sent_));
  rows_sent_ += rows;
  chunk.set_outputs(std::max(rows_sent_ + 1 - (next_output_ + outputs_in_flight_), 0));
  outputs_in_flight_ += chunk.outputs();
  const auto draft_tokens = rows_sent_ - static_cast<int>(tokens_.size());
  if (masks_ && draft_tokens >= 0) masks_->AddMasks(draft_tokens, chunk);
  return chunk;
}

std::optional<TokenSpan> Sequence::Verifiable(TokenSpan draft_tokens) {
  if (!masks_ || draft_tokens.empty()) return draft_tokens;
  const std::optional<int> count = lacks_mask() ? std::nullopt : masks_->CountAllowed(draft_tokens);
  return count ? std::optional(draft_tokens.first(*count)) : std::nullopt;
}

internal::Chunk Sequence::NextVerifyBatch(int slot, TokenSpan draft_tokens) {
  const bool is_first = unverified_.empty();
  YOKE_CHECK(is_first != awaits_outputs());
  is_token_withheld_ = is_first;  // Draft tokens can only follow a given token.
  internal::Chunk chunk =
      NextChunk(slot, (is_first ? 1 : 0) + static_cast<int>(draft_tokens.size()));
  chunk.mutable_tokens()->Add(draft_tokens.begin(), draft_tokens.end());
  unverified_.insert(unverified_.end(), draft_tokens.begin(), draft_tokens.end());
  return chunk;
}

// Every row draws as it would in a plain step, with the noise of its position. So a draft changes
// no token: it only lets later rows count, as long as it equals what was drawn.
void Sequence::Receive(Outputs outputs) {
  outputs_in_flight_ -= static_cast<int>(outputs.size());
  if (ended() || outputs.empty()) return;
  TokenUpdate update;
  for (const internal::OutputToken* output : outputs) {
    update.failure = Accept(*output, update);
    if (!update.failure.ok()) update.ending = Ending::kFailed;
    if (!unverified_.empty() && (update.ending || output->token() != unverified_.front())) {
      Rewind();
      break;
    }
    if (update.ending) break;
    if (!unverified_.empty()) unverified_.erase(unverified_.begin());
  }
  Deliver(std::move(update));
}

void Sequence::Rewind() {
  unverified_.clear();
  rows_sent_ = std::min(rows_sent_, next_output_ - 1);
  outputs_in_flight_ = 0;
}

absl::Status Sequence::Accept(const internal::OutputToken& output, TokenUpdate& update) {
  if (!IsFinite(output)) {
    return absl::InternalError(absl::StrFormat(
        "the model's output for position %d is not a finite number: its weights may be damaged, or "
        "its activations overflowed",
        next_output_));
  }
  const int32_t token = output.token();
  if (next_output_ < std::ssize(request_.prompt)) {
    update.prompt_scores.push_back(ToScoredToken(output));
  } else {
    if (masks_ && !masks_->Advance(token)) return NoAllowedToken();
    tokens_.push_back(token);
    cache_keys_.push_back(token);
    update.tokens.push_back(ToScoredToken(output));
    if (std::ranges::count(request_.stop_tokens, token) > 0) update.ending = Ending::kStopToken;
  }
  if (++next_output_ == final_length_ && !update.ending) update.ending = Ending::kLength;
  return absl::OkStatus();
}

std::optional<MaskJob> Sequence::TakeMaskJob(RequestId id) {
  return masks_ ? masks_->TakeJob(id) : std::nullopt;
}

void Sequence::SetMasks(absl::StatusOr<std::vector<ConstraintState>> states) {
  if (!states.ok()) return End(Ending::kFailed, states.status());
  if (masks_) masks_->SetStates(*std::move(states));
}

void Sequence::End(Ending ending, absl::Status failure) {
  if (!ended()) Deliver({.ending = ending, .failure = std::move(failure)});
}

void Sequence::Deliver(TokenUpdate update) {
  const bool last = update.ending.has_value();
  has_failed_ = update.ending == Ending::kFailed;
  update.cached_tokens = cached_tokens_;
  sink_(std::move(update));
  if (last) sink_ = nullptr;
}

}  // namespace yoke

#include "coordinator/service/response_builder.h"

#include <algorithm>
#include <string>
#include <utility>

#include "coordinator/service/random_id.h"

namespace yoke {

ResponseBuilder::ResponseBuilder(const v1::GenerateRequest& request, const Prompt& prompt,
                                 const Tokenizer& tokenizer,
                                 std::shared_ptr<const ReplyConstraint> constraint)
    : tokenizer_(tokenizer),
      end_tokens_(prompt.end_tokens),
      decoder_(tokenizer),
      parser_(prompt.reply, {request.stop().begin(), request.stop().end()}),
      constraint_(std::move(constraint)),
      with_logprobs_(request.has_logprobs()) {
  if (request.has_max_tokens()) max_tokens_ = request.max_tokens();
  usage_.set_prompt_tokens(static_cast<int>(prompt.tokens.size()));
  if (!request.echo()) return;
  v1::Echo& echo = *next_.mutable_prompt();
  echo.set_text(prompt.text);
  echo.mutable_token_ids()->Assign(prompt.tokens.begin(), prompt.tokens.end());
  if (with_logprobs_) Describe({.token = prompt.tokens.front()}, *echo.add_logprobs());
}

absl::Status ResponseBuilder::Add(const TokenUpdate& update) {
  usage_.set_cached_tokens(update.cached_tokens);
  for (const ScoredToken& token : update.prompt_scores) {
    Describe(token, *next_.mutable_prompt()->add_logprobs());
  }
  for (const ScoredToken& token : update.tokens) {
    if (!finished_) RETURN_IF_ERROR(AddToken(token));
  }
  if (!update.ending || finished_) return absl::OkStatus();
  return Finish(/*turn_ended=*/update.ending == Ending::kStopToken);
}

std::optional<v1::GenerateResponse> ResponseBuilder::Take() {
  // The echo waits for the first token or the end, by when all of the prompt's scores are in.
  if (next_.token_ids().empty() && !next_.has_usage()) return std::nullopt;
  return std::exchange(next_, {});
}

std::vector<int32_t> ResponseBuilder::TokensThatCloseReasoning() const {
  return tokenizer_.Encode(parser_.ReasoningEnding()).value_or(std::vector<int32_t>());
}

absl::Status ResponseBuilder::AddToken(const ScoredToken& token) {
  next_.add_token_ids(token.token);
  usage_.set_completion_tokens(usage_.completion_tokens() + 1);
  if (with_logprobs_) Describe(token, *next_.add_logprobs());
  // Some vocabularies do not mark their end tokens as special.
  if (tokenizer_.EndsTurn(token.token) || std::ranges::count(end_tokens_, token.token) > 0) {
    return absl::OkStatus();
  }
  const bool is_spelt =
      tokenizer_.IsSpecial(token.token) && parser_.Keeps(tokenizer_.Bytes(token.token));
  const bool was_reasoning = !parser_.ReasoningEnding().empty();
  RETURN_IF_ERROR(AddParts(parser_.Push(decoder_.Push(token.token, is_spelt))));
  if (was_reasoning) usage_.set_reasoning_tokens(usage_.completion_tokens());
  if (!parser_.stop_string() && !parser_.has_had_single_call()) return absl::OkStatus();
  return Finish(/*turn_ended=*/false);
}

absl::Status ResponseBuilder::AddParts(const ReplyParts& parts) {
  *next_.mutable_reasoning() += parts.reasoning;
  *next_.mutable_text() += parts.text;
  if (constraint_ != nullptr) answer_ += parts.text;
  for (const CallPiece& piece : parts.calls) RETURN_IF_ERROR(AddCallPiece(piece));
  return absl::OkStatus();
}

absl::Status ResponseBuilder::AddCallPiece(const CallPiece& piece) {
  auto& deltas = *next_.mutable_tool_call_deltas();
  if (!piece.name.empty()) {
    call_.Clear();
    call_.set_id(RandomId("call_"));
    call_.set_name(piece.name);
    v1::ToolCallDelta& first = *deltas.Add();
    first.set_index(calls_++);
    first.set_id(call_.id());
    first.set_name(call_.name());
    first.set_text_offset(static_cast<int>(piece.text_offset));
  } else if (deltas.empty()) {
    deltas.Add()->set_index(calls_ - 1);
  }
  *deltas.rbegin()->mutable_arguments() += piece.arguments;
  *call_.mutable_arguments() += piece.arguments;
  if (!piece.is_complete) return absl::OkStatus();
  if (constraint_ != nullptr) {
    RETURN_IF_ERROR(constraint_->CheckCall(call_.name(), call_.arguments()));
  }
  *next_.add_tool_calls() = std::move(call_);
  return absl::OkStatus();
}

absl::Status ResponseBuilder::Finish(bool turn_ended) {
  RETURN_IF_ERROR(AddParts(parser_.Push(decoder_.Finish())));
  RETURN_IF_ERROR(AddParts(parser_.Finish(turn_ended)));
  const v1::FinishReason reason = FindReason(turn_ended);
  if (constraint_ != nullptr && reason == v1::FINISH_REASON_END_TOKEN && calls_ == 0) {
    RETURN_IF_ERROR(constraint_->CheckAnswer(answer_));
  }
  next_.set_finish_reason(reason);
  if (reason == v1::FINISH_REASON_STOP_STRING) next_.set_stop_string(*parser_.stop_string());
  next_.set_context_full(reason == v1::FINISH_REASON_LENGTH &&
                         max_tokens_ != usage_.completion_tokens());
  *next_.mutable_usage() = usage_;
  finished_ = true;
  return absl::OkStatus();
}

v1::FinishReason ResponseBuilder::FindReason(bool turn_ended) const {
  if (parser_.has_had_single_call()) return v1::FINISH_REASON_TOOL_CALLS;
  if (parser_.stop_string()) return v1::FINISH_REASON_STOP_STRING;
  if (!turn_ended) return v1::FINISH_REASON_LENGTH;
  return parser_.has_whole_calls() ? v1::FINISH_REASON_TOOL_CALLS : v1::FINISH_REASON_END_TOKEN;
}

void ResponseBuilder::Describe(const ScoredToken& token, v1::Logprobs& logprobs) const {
  const auto fill = [this](int32_t id, float logprob, v1::TokenLogprob& entry) {
    entry.set_id(id);
    entry.set_logprob(logprob);
    entry.set_piece(std::string(tokenizer_.Bytes(id)));
  };
  fill(token.token, token.logprob, *logprobs.mutable_token());
  for (const TokenLogprob& top : token.top) fill(top.token, top.logprob, *logprobs.add_top());
}

}  // namespace yoke

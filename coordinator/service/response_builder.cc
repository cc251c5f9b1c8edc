#include "coordinator/service/response_builder.h"

#include <string>
#include <utility>

#include "coordinator/service/random_id.h"

namespace yoke {

ResponseBuilder::ResponseBuilder(const v1::GenerateRequest& request, const Prompt& prompt,
                                 const Tokenizer& tokenizer)
    : tokenizer_(tokenizer),
      decoder_(tokenizer),
      stops_({request.stop().begin(), request.stop().end()}),
      with_logprobs_(request.has_logprobs()) {
  usage_.set_prompt_tokens(static_cast<int>(prompt.tokens.size()));
  if (prompt.reply) {
    ReplyFormat format = *prompt.reply;
    format.single_call = request.single_tool_call();
    parser_.emplace(std::move(format));
  }
  if (!request.echo()) return;
  v1::Echo& echo = *next_.mutable_prompt();
  echo.set_text(prompt.text);
  echo.mutable_token_ids()->Assign(prompt.tokens.begin(), prompt.tokens.end());
  if (with_logprobs_) Describe({.token = prompt.tokens.front()}, *echo.add_logprobs());
}

void ResponseBuilder::Add(const TokenUpdate& update) {
  usage_.set_cached_tokens(update.cached_tokens);
  for (const ScoredToken& token : update.prompt_scores) {
    Describe(token, *next_.mutable_prompt()->add_logprobs());
  }
  for (const ScoredToken& token : update.tokens) {
    if (!finished_) AddToken(token);
  }
  if (update.ending && !finished_) {
    Finish(update.ending == Ending::kStopToken ? v1::FINISH_REASON_END_TOKEN
                                               : v1::FINISH_REASON_LENGTH);
  }
}

std::optional<v1::GenerateResponse> ResponseBuilder::Take() {
  // The echo waits for the first token or the end, by when all of the prompt's scores are in.
  if (next_.token_ids().empty() && !next_.has_usage()) return std::nullopt;
  return std::exchange(next_, {});
}

void ResponseBuilder::AddToken(const ScoredToken& token) {
  next_.add_token_ids(token.token);
  usage_.set_completion_tokens(usage_.completion_tokens() + 1);
  if (with_logprobs_) Describe(token, *next_.add_logprobs());
  // Some vocabularies do not mark their end tokens as special.
  if (tokenizer_.EndsTurn(token.token)) return;
  const bool markup = parser_ && parser_->Needs(tokenizer_.Bytes(token.token));
  AddText(stops_.Push(decoder_.Push(token.token, markup)));
  if (stops_.match()) return Finish(v1::FINISH_REASON_STOP_STRING);
  if (parser_ && parser_->done()) Finish(v1::FINISH_REASON_TOOL_CALLS);
}

void ResponseBuilder::AddText(const std::string& text) {
  AddParts(parser_ ? parser_->Push(text) : ReplyParts{.text = text});
}

void ResponseBuilder::AddParts(const ReplyParts& parts) {
  *next_.mutable_reasoning() += parts.reasoning;
  *next_.mutable_text() += parts.text;
  for (const ToolCall& call : parts.calls) {
    v1::ToolCall& added = *next_.add_tool_calls();
    added.set_id(RandomId("call_"));
    added.set_name(call.name);
    added.set_arguments(call.arguments);
  }
}

void ResponseBuilder::Finish(v1::FinishReason reason) {
  AddText(stops_.Push(decoder_.Finish()));
  AddText(stops_.Finish());
  if (stops_.match()) reason = v1::FINISH_REASON_STOP_STRING;
  if (parser_) {
    const bool turn_ended = reason == v1::FINISH_REASON_END_TOKEN;
    AddParts(parser_->Finish(turn_ended));
    if (parser_->done() || (turn_ended && parser_->has_calls())) {
      reason = v1::FINISH_REASON_TOOL_CALLS;
    }
  }
  next_.set_finish_reason(reason);
  if (reason == v1::FINISH_REASON_STOP_STRING) next_.set_stop_string(*stops_.match());
  *next_.mutable_usage() = usage_;
  finished_ = true;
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

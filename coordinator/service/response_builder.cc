#include "coordinator/service/response_builder.h"

#include <string>
#include <utility>

namespace yoke {

ResponseBuilder::ResponseBuilder(const v1::GenerateRequest& request, const Prompt& prompt,
                                 const Tokenizer& tokenizer)
    : tokenizer_(tokenizer),
      decoder_(tokenizer),
      stops_({request.stop().begin(), request.stop().end()}),
      with_logprobs_(request.has_logprobs()) {
  usage_.set_prompt_tokens(static_cast<int>(prompt.tokens.size()));
  if (!request.echo()) return;
  v1::Echo& echo = *next_.mutable_prompt();
  echo.set_text(prompt.text);
  echo.mutable_token_ids()->Assign(prompt.tokens.begin(), prompt.tokens.end());
  if (with_logprobs_) Describe({.token = prompt.tokens.front()}, *echo.add_logprobs());
}

void ResponseBuilder::Add(const TokenUpdate& update) {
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
  *next_.mutable_text() += stops_.Push(decoder_.Push(token.token));
  if (stops_.match()) Finish(v1::FINISH_REASON_STOP_STRING);
}

void ResponseBuilder::Finish(v1::FinishReason reason) {
  *next_.mutable_text() += stops_.Push(decoder_.Finish());
  *next_.mutable_text() += stops_.Finish();
  next_.set_finish_reason(stops_.match() ? v1::FINISH_REASON_STOP_STRING : reason);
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

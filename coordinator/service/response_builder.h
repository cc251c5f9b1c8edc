// Turns one request's tokens into its responses: text, reasoning, calls, stop strings,
// log-probabilities and usage.
#pragma once

#include <optional>
#include <string_view>

#include "coordinator/scheduler/request.h"
#include "coordinator/service/prompt.h"
#include "coordinator/text/streaming.h"
#include "proto/inference.pb.h"

namespace yoke {

// What the responses join to does not depend on how the tokens are divided into updates.
class ResponseBuilder {
 public:
  ResponseBuilder(const v1::GenerateRequest& request, const Prompt& prompt,
                  const Tokenizer& tokenizer);

  // `update` must not report a failure or a cancellation. Tokens past the reply's end are dropped.
  void Add(const TokenUpdate& update);

  // What has been added since the last call, if a client can be told any of it yet.
  std::optional<v1::GenerateResponse> Take();

  // Whether the last response has been built.
  bool finished() const { return finished_; }
  int prompt_tokens() const { return usage_.prompt_tokens(); }

 private:
  void AddToken(const ScoredToken& token);
  void AddText(const std::string& text);
  void AddParts(const ReplyParts& parts);
  void Finish(v1::FinishReason reason);
  void Describe(const ScoredToken& token, v1::Logprobs& logprobs) const;

  Tokenizer tokenizer_;
  StreamDecoder decoder_;
  StopMatcher stops_;
  std::optional<ReplyParser> parser_;  // For a reply to messages.
  bool with_logprobs_;
  bool finished_ = false;
  v1::Usage usage_;
  v1::GenerateResponse next_;
};

}  // namespace yoke

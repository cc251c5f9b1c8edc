// Turns one request's tokens into its responses: text, reasoning, calls, stop strings,
// log-probabilities and usage.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/chat/reply_parser.h"
#include "coordinator/scheduler/request.h"
#include "coordinator/service/constraint.h"
#include "coordinator/service/prompt.h"
#include "coordinator/text/streaming.h"
#include "proto/inference.pb.h"

namespace yoke {

// What the responses join to does not depend on how the tokens are divided into updates.
class ResponseBuilder {
 public:
  // `constraint` may be null.
  ResponseBuilder(const v1::GenerateRequest& request, const Prompt& prompt,
                  const Tokenizer& tokenizer, std::shared_ptr<const ReplyConstraint> constraint);

  // `update` must not report a failure or a cancellation. Tokens past the reply's end are dropped.
  // Fails with Aborted if the answer or a call breaks its schema, and must not be used after that.
  absl::Status Add(const TokenUpdate& update);

  // What has been added since the last call, if a client can be told any of it yet.
  std::optional<v1::GenerateResponse> Take();

  // Empty unless the reply is in its reasoning.
  std::vector<int32_t> TokensThatCloseReasoning() const;

  // Whether the last response has been built.
  bool finished() const { return finished_; }
  int prompt_tokens() const { return usage_.prompt_tokens(); }

 private:
  absl::Status AddToken(const ScoredToken& token);
  absl::Status AddParts(const ReplyParts& parts);
  absl::Status AddCallPiece(const CallPiece& piece);
  absl::Status Finish(bool turn_ended);
  v1::FinishReason FindReason(bool turn_ended) const;
  void Describe(const ScoredToken& token, v1::Logprobs& logprobs) const;

  Tokenizer tokenizer_;
  std::vector<int32_t> end_tokens_;  // Beside the tokenizer's.
  StreamDecoder decoder_;
  ReplyParser parser_;
  std::shared_ptr<const ReplyConstraint> constraint_;
  std::optional<int> max_tokens_;
  bool with_logprobs_;

  std::string answer_;  // Kept only for `constraint_` to check.
  v1::ToolCall call_;   // The latest.
  int calls_ = 0;
  bool finished_ = false;
  v1::Usage usage_;
  v1::GenerateResponse next_;
};

}  // namespace yoke

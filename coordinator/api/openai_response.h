// Writes OpenAI's JSON.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "coordinator/api/answer.h"
#include "coordinator/api/openai_message.h"
#include "coordinator/api/openai_request.h"
#include "proto/inference.pb.h"

namespace yoke {

class OpenAiResponse final : public Answer {
 public:
  // `call` must outlive this.
  OpenAiResponse(const OpenAiCall& call, std::string model);

  void WriteChoice(int choice, const JoinedReply& reply, TextSink write) override;
  std::string OpeningEvents(int prompt_tokens) override;
  std::string Events(int choice, const v1::GenerateResponse& response) override;
  std::string ClosingEvents() override;
  std::string ErrorEvents(int http_status, const absl::Status& error) const override;

 private:
  // What has been written of a choice.
  struct Choice {
    OpenAiMessage message;
    v1::Usage usage;
    int64_t characters = 0;  // Before the next token, for `text_offset`.
  };

  // The JSON before the first of the `choices`, and that after the last, with the usage.
  std::string Opening(bool usage_follows = false) const;
  std::string Closing() const;
  // The two ranges stand in for the response's own log-probabilities.
  template <typename Positions>
  void WriteChoiceJson(int index, const v1::GenerateResponse& response,
                       const Positions& prompt_logprobs, const Positions& logprobs, TextSink write);
  Json UsageJson() const;

  const OpenAiCall& call_;
  std::string model_;
  std::string id_;
  int64_t created_;
  std::vector<Choice> choices_;
};

std::string OpenAiErrorBody(int http_status, const absl::Status& error);

}  // namespace yoke

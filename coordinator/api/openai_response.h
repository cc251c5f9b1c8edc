// Writes OpenAI's JSON.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "common/status.h"
#include "coordinator/api/answer.h"
#include "coordinator/api/openai_message.h"
#include "coordinator/api/openai_request.h"
#include "proto/inference.pb.h"

namespace yoke {

class OpenAiResponse final : public Answer {
 public:
  // `call` must outlive this.
  OpenAiResponse(const OpenAiCall& call, std::string model);

  std::string Body(std::span<const v1::GenerateResponse> choices) override;
  std::string OpeningEvents(int prompt_tokens) override;
  std::string Events(int choice, const v1::GenerateResponse& response) override;
  std::string ClosingEvents() override;
  std::string ErrorEvents(int http_status, const absl::Status& error) const override;
  std::string IdleEvent() const override;

 private:
  using Json = nlohmann::ordered_json;

  // What has been written of a choice.
  struct Choice {
    OpenAiMessage message;
    v1::Usage usage;
    int64_t characters = 0;  // Before the next token, for `text_offset`.
  };

  Json Envelope() const;
  Json ChoiceJson(int index, const v1::GenerateResponse& response);
  Json UsageJson() const;

  const OpenAiCall& call_;
  std::string model_;
  std::string id_;
  int64_t created_;
  std::vector<Choice> choices_;
};

std::string OpenAiErrorBody(int http_status, const absl::Status& error);
std::string ModelsBody(const v1::StatusResponse& status, int64_t created);
std::string HealthBody(const v1::StatusResponse& status);

}  // namespace yoke

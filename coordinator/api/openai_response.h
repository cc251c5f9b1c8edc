// Writes OpenAI's JSON. Whatever goes in, what comes out is valid.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "common/status.h"
#include "coordinator/api/openai_request.h"
#include "proto/inference.pb.h"

namespace yoke {

// The answer to one call. Use either the events or Collect and Body.
class OpenAiResponse {
 public:
  // `call` must outlive this.
  OpenAiResponse(const OpenAiCall& call, std::string model);

  // Server-sent events, each with its framing.
  std::string OpeningEvents() const;
  std::string Event(int choice, const v1::GenerateResponse& response);
  std::string ClosingEvents() const;

  void Collect(int choice, const v1::GenerateResponse& response);
  std::string Body();

 private:
  using Json = nlohmann::ordered_json;

  struct Choice {
    v1::GenerateResponse collected;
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

std::string ErrorBody(int http_status, const absl::Status& error);
// Ends a stream that has failed.
std::string ErrorEvents(int http_status, const absl::Status& error);
std::string ModelsBody(const v1::StatusResponse& status, int64_t created);
std::string HealthBody(const v1::StatusResponse& status);

}  // namespace yoke

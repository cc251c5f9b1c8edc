// Writes the JSON of Anthropic's Messages API.
#pragma once

#include <string>

#include "coordinator/api/answer.h"

namespace yoke {

// For one choice. Streamed or not, the thinking comes first, and then texts and calls as the model
// wrote them. The last call is complete only if the stop reason is "tool_use".
class AnthropicResponse final : public Answer {
 public:
  explicit AnthropicResponse(std::string model);

  void WriteChoice(int choice, const JoinedReply& reply, TextSink write) override;
  std::string OpeningEvents(int prompt_tokens) override;
  std::string Events(int choice, const v1::GenerateResponse& response) override;
  std::string ClosingEvents() override;
  std::string ErrorEvents(int http_status, const absl::Status& error) const override;
  std::string IdleEvent() override;

 private:
  Json MessageJson(const v1::GenerateResponse& reply) const;
  // These give the events that do what they say.
  std::string StartBlock(const Json& block);
  std::string AddToBlock(const Json& delta) const;
  std::string StopBlock();

  std::string model_;
  std::string id_;
  int blocks_ = 0;
  std::string open_block_;  // Its type, or empty.
  size_t text_bytes_ = 0;
  v1::GenerateResponse last_;
};

std::string AnthropicErrorBody(int http_status, const absl::Status& error);
std::string TokenCountBody(int tokens);

}  // namespace yoke

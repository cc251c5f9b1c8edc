// The assistant's message in OpenAI's chat completions.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "coordinator/api/custom_tools.h"
#include "coordinator/api/openai_request.h"
#include "proto/inference.pb.h"

namespace yoke {

// Writes the message of one choice, either whole or as a stream's deltas.
class OpenAiMessage {
 public:
  // `call` must outlive this.
  explicit OpenAiMessage(const OpenAiCall& call) : call_(call) {}

  // The choice's `message`, from its responses joined.
  nlohmann::ordered_json Whole(const v1::GenerateResponse& reply) const;
  // The choice's `delta`, for each of its responses in turn.
  nlohmann::ordered_json Delta(const v1::GenerateResponse& response);

 private:
  nlohmann::ordered_json CallJson(const v1::ToolCallDelta& piece,
                                  std::optional<CustomInput>& input) const;

  const OpenAiCall& call_;
  std::optional<CustomInput> input_;  // While Delta writes a call of a custom tool.
};

}  // namespace yoke

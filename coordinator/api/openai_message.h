// The assistant's message in OpenAI's chat completions.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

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
  // Takes a custom tool's free text out of the arguments that the model writes for it.
  class CustomInput {
   public:
    std::string Push(const std::string& piece);

   private:
    enum class State : uint8_t { kOpening, kText, kEnded, kOther };

    State state_ = State::kOpening;
    std::string held_;
  };

  nlohmann::ordered_json CallJson(const v1::ToolCallDelta& piece,
                                  std::optional<CustomInput>& input) const;

  const OpenAiCall& call_;
  std::optional<CustomInput> input_;  // While Delta writes a call of a custom tool.
};

}  // namespace yoke

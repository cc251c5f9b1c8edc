// The assistant's message in OpenAI's chat completions.
#pragma once

#include <nlohmann/json_fwd.hpp>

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
  const OpenAiCall& call_;
  int calls_ = 0;  // Those that Delta has written.
};

}  // namespace yoke

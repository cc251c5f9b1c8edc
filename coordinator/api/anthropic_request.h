// Translates the bodies of Anthropic's Messages API into the service's requests.
#pragma once

#include <string_view>

#include "common/base/status.h"
#include "proto/inference.pb.h"

namespace yoke {

struct AnthropicCall {
  v1::GenerateRequest request;
  bool stream = false;
};

// These check types, and refuse the parameters that would change the result but are not supported.
// Other unknown fields are ignored. The service checks the ranges.
absl::StatusOr<AnthropicCall> ParseAnthropicCall(std::string_view body);
absl::StatusOr<v1::TokenizeRequest> ParseAnthropicCount(std::string_view body);

}  // namespace yoke

// Translates the bodies of OpenAI's completion routes into GenerateRequests.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/status.h"
#include "proto/inference.pb.h"

namespace yoke {

enum class OpenAiRoute : uint8_t { kCompletions, kChat };

struct OpenAiCall {
  // The request behind all samples of a prompt.
  v1::GenerateRequest Request(int prompt) const;
  // They are numbered by prompt, and then by sample.
  int choices() const { return static_cast<int>(prompts.size()) * samples; }

  OpenAiRoute route = OpenAiRoute::kCompletions;
  std::vector<v1::GenerateRequest> prompts;  // Each holds a prompt and nothing else.
  v1::GenerateRequest settings;              // Everything else.
  std::set<std::string> custom_tools;
  int samples = 1;  // OpenAI's `n`.
  bool stream = false;
  bool include_usage = false;
  bool return_token_ids = false;
};

// Checks types, and refuses the parameters of OpenAI's and of other servers that would change the
// result but are not supported. Other unknown fields are ignored. The service checks the ranges.
absl::StatusOr<OpenAiCall> ParseOpenAiCall(OpenAiRoute route, std::string_view body);

}  // namespace yoke

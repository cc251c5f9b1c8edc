// The many ways in which clients say whether, how hard and how long the model may reason.
#pragma once

#include <optional>
#include <string>

#include "coordinator/api/json_fields.h"
#include "proto/inference.pb.h"

namespace yoke {

// Sets the request's budget, and its template variables: `enable_thinking` and `reasoning_effort`,
// unless the client's own `chat_template_kwargs` have them. `effort` overrides any in `fields`.
void ReadReasoning(const JsonFields& fields, v1::GenerateRequest& request,
                   std::optional<std::string> effort = std::nullopt);

}  // namespace yoke

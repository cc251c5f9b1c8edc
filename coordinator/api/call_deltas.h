#pragma once

#include <vector>

#include "proto/inference.pb.h"

namespace yoke {

// One piece for each call that `response` has news of. In a whole reply, these are all its calls,
// also one that was cut off.
inline std::vector<v1::ToolCallDelta> JoinCallDeltas(const v1::GenerateResponse& response) {
  std::vector<v1::ToolCallDelta> calls;
  for (const v1::ToolCallDelta& delta : response.tool_call_deltas()) {
    if (calls.empty() || calls.back().index() != delta.index()) {
      calls.push_back(delta);
    } else {
      *calls.back().mutable_arguments() += delta.arguments();
    }
  }
  return calls;
}

}  // namespace yoke

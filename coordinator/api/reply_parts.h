// The texts and calls of a response, for the APIs that show them in the order they were written.
#pragma once

#include <string>
#include <utility>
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

// Passes on the texts, none of them empty, and the calls' pieces. `text_bytes` counts the reply's
// text in earlier responses, and is advanced.
template <typename OnText, typename OnCall>
void ForEachPart(const v1::GenerateResponse& response, size_t& text_bytes, OnText on_text,
                 OnCall on_call) {
  const size_t first = text_bytes;
  const auto pass_text_until = [&](size_t offset) {
    const size_t start = std::exchange(text_bytes, offset);
    if (offset > start) on_text(response.text().substr(start - first, offset - start));
  };
  for (const v1::ToolCallDelta& piece : JoinCallDeltas(response)) {
    if (!piece.id().empty()) pass_text_until(piece.text_offset());
    on_call(piece);
  }
  pass_text_until(first + response.text().size());
}

}  // namespace yoke

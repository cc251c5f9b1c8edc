#include "coordinator/api/openai_message.h"

#include <nlohmann/json.hpp>

#include "coordinator/api/reply_parts.h"

namespace yoke {

using Json = nlohmann::ordered_json;

Json OpenAiMessage::CallJson(const v1::ToolCallDelta& piece,
                             std::optional<CustomInput>& input) const {
  const bool is_first = !piece.id().empty();
  if (is_first) {
    input = call_.custom_tools.contains(piece.name()) ? std::optional(CustomInput()) : std::nullopt;
  }
  const char* type = input ? "custom" : "function";
  Json call = Json::object();
  if (is_first) call = {{"id", piece.id()}, {"type", type}, {type, {{"name", piece.name()}}}};
  if (input) {
    call[type]["input"] = input->Push(piece.arguments());
  } else {
    call[type]["arguments"] = piece.arguments();
  }
  return call;
}

Json OpenAiMessage::Whole(const v1::GenerateResponse& reply) const {
  Json message = {{"role", "assistant"}, {"content", reply.text()}};
  if (reply.text().empty() && !reply.tool_call_deltas().empty()) message["content"] = nullptr;
  if (!reply.reasoning().empty()) message["reasoning_content"] = reply.reasoning();
  std::optional<CustomInput> input;
  for (const v1::ToolCallDelta& call : JoinCallDeltas(reply)) {
    message["tool_calls"].push_back(CallJson(call, input));
  }
  return message;
}

Json OpenAiMessage::Delta(const v1::GenerateResponse& response) {
  Json delta = Json::object();
  if (!response.reasoning().empty()) delta["reasoning_content"] = response.reasoning();
  for (const v1::ToolCallDelta& piece : JoinCallDeltas(response)) {
    delta["tool_calls"].emplace_back(CallJson(piece, input_))["index"] = piece.index();
  }
  if (!response.text().empty() || delta.empty()) delta["content"] = response.text();
  return delta;
}

}  // namespace yoke

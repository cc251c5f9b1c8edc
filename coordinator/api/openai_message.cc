#include "coordinator/api/openai_message.h"

#include <nlohmann/json.hpp>

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

Json CallJson(const v1::ToolCall& call) {
  return {{"id", call.id()},
          {"type", "function"},
          {"function", {{"name", call.name()}, {"arguments", call.arguments()}}}};
}

}  // namespace

Json OpenAiMessage::Whole(const v1::GenerateResponse& reply) const {
  Json message = {{"role", "assistant"}, {"content", reply.text()}};
  if (reply.text().empty() && !reply.tool_calls().empty()) message["content"] = nullptr;
  if (!reply.reasoning().empty()) message["reasoning_content"] = reply.reasoning();
  for (const v1::ToolCall& call : reply.tool_calls()) {
    message["tool_calls"].push_back(CallJson(call));
  }
  return message;
}

Json OpenAiMessage::Delta(const v1::GenerateResponse& response) {
  Json delta = Json::object();
  if (!response.reasoning().empty()) delta["reasoning_content"] = response.reasoning();
  for (const v1::ToolCall& call : response.tool_calls()) {
    delta["tool_calls"].emplace_back(CallJson(call))["index"] = calls_++;
  }
  if (!response.text().empty() || delta.empty()) delta["content"] = response.text();
  return delta;
}

}  // namespace yoke

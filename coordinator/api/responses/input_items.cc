#include "coordinator/api/responses/input_items.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "coordinator/api/custom_tools.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

std::string TextOf(const JsonFields& item, const char* key) {
  return AsText(MemberOf(item.json(), key));
}

bool IsAssistants(const JsonFields& item) {
  const std::string type = TextOf(item, "type");
  return TextOf(item, "role") == "assistant" || type == "reasoning" || type.ends_with("_call");
}

v1::Message& AddMessage(const std::string& role, v1::GenerateRequest& request) {
  v1::Message& message = *request.add_messages();
  message.set_role(role);
  return message;
}

v1::Message& OpenReply(v1::GenerateRequest& request) {
  auto& messages = *request.mutable_messages();
  const bool is_open = !messages.empty() && messages.rbegin()->role() == "assistant";
  return is_open ? *messages.rbegin() : AddMessage("assistant", request);
}

// Some clients keep only the summary.
void ReadReasoningItem(const Json& item, std::string& reasoning) {
  const Json& content = MemberOf(item, "content");
  for (const Json& part : content.empty() ? MemberOf(item, "summary") : content) {
    absl::StrAppend(&reasoning, reasoning.empty() ? "" : "\n", AsText(MemberOf(part, "text")));
  }
}

void ReadCall(const JsonFields& item, bool is_custom, v1::ToolCall& call) {
  call.set_id(TextOf(item, "call_id"));
  call.set_name(QualifiedName(TextOf(item, "namespace"), TextOf(item, "name")));
  call.set_arguments(is_custom ? CustomArguments(TextOf(item, "input"))
                               : TextOf(item, "arguments"));
}

}  // namespace

std::string QualifiedName(const std::string& space, const std::string& name) {
  return space.empty() ? name : absl::StrCat(space, "__", name);
}

void ReadItem(const JsonFields& item, Age age, v1::GenerateRequest& request) {
  const std::string type = item.String("type").value_or("message");
  if (type == "message") {
    const std::string role = item.RequiredString("role");
    if (age == Age::kNew && item.Find("content") == nullptr) item.Fail("content", "is required");
    ReadContent(item, "content", age,
                role == "assistant" ? OpenReply(request) : AddMessage(role, request));
  } else if (type == "reasoning") {
    ReadReasoningItem(item.json(), *OpenReply(request).mutable_reasoning());
  } else if (type == "function_call" || type == "custom_tool_call") {
    ReadCall(item, type == "custom_tool_call", *OpenReply(request).add_tool_calls());
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    v1::Message& result = AddMessage("tool", request);
    result.set_tool_call_id(TextOf(item, "call_id"));
    ReadContent(item, "output", Age::kEarlier, result);
  } else {
    // The calls and results of tools that only OpenAI's models know.
    ReadContentPart(item, type.ends_with("_output") ? Age::kEarlier : age,
                    IsAssistants(item) ? OpenReply(request) : AddMessage("user", request));
  }
}

void ReadItems(std::span<const JsonFields> items, v1::GenerateRequest& request) {
  size_t first_new = items.size();
  while (first_new > 0 && !IsAssistants(items[first_new - 1])) --first_new;
  if (first_new > 0 && TextOf(items[first_new - 1], "type").ends_with("_call"))
    first_new = items.size();
  for (size_t i = 0; i < items.size(); ++i) {
    ReadItem(items[i], i < first_new ? Age::kEarlier : Age::kNew, request);
  }
}

}  // namespace yoke

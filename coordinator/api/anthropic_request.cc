#include "coordinator/api/anthropic_request.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "coordinator/api/chat_fields.h"
#include "coordinator/api/content.h"
#include "coordinator/api/json_fields.h"
#include "coordinator/api/reasoning_fields.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

constexpr Unsupported kUnsupportedMessagesParameters[] = {
    {"compaction"}, {"container"}, {"mcp_servers"}, {"output_format"}, {"thread"}};

// What the messages say beside their content.
struct History {
  std::optional<std::string> effort;
  std::set<std::string> referenced_tools;
};

// References lie at several depths, in the results of the client's tools and of Anthropic's.
void FindReferences(const Json& value, History& history) {
  if (MemberOf(value, "type") == "tool_reference") {
    for (const char* key : {"tool_name", "name"}) {
      history.referenced_tools.insert(AsText(MemberOf(value, key)));
    }
  }
  if (!value.is_structured()) return;
  for (const Json& part : value) FindReferences(part, history);
}

// The model wrote this, so nothing in it is a reason to refuse the conversation.
void ReadToolUse(const Json& block, v1::ToolCall& call) {
  call.set_id(AsText(MemberOf(block, "id")));
  call.set_name(AsText(MemberOf(block, "name")));
  call.set_arguments(AsText(MemberOf(block, "input")));
}

void ReadToolResult(const JsonFields& block, v1::Message& result) {
  result.set_role("tool");
  result.set_tool_call_id(AsText(MemberOf(block.json(), "tool_use_id")));
  ReadContent(block, "content", Age::kEarlier, result);
}

// Each tool result becomes a message of its own, before one with the other blocks.
void ReadMessage(const JsonFields& given, Age age, v1::GenerateRequest& request) {
  v1::Message message;
  message.set_role(given.RequiredString("role"));
  const bool is_system = message.role() == "system";
  if (message.role() != "user" && message.role() != "assistant" && !is_system) {
    given.FailValue("role", message.role());
  }
  const Json& content = MemberOf(given.json(), "content");
  if (content.is_null() && age == Age::kNew && !is_system) given.Fail("content", "is required");
  const int earlier_messages = request.messages_size();
  if (content.is_array() && std::ranges::all_of(content, &Json::is_object)) {
    for (const JsonFields& block : given.Objects("content")) {
      const Json& type = MemberOf(block.json(), "type");
      if (type == "tool_result") {
        ReadToolResult(block, *request.add_messages());
      } else if (type == "tool_use") {
        ReadToolUse(block.json(), *message.add_tool_calls());
      } else {
        ReadContentPart(block, age, message);
      }
    }
  } else {
    ReadContent(given, "content", age, message);
  }
  const bool has_content = !message.content().empty() || !message.images().empty();
  const bool has_results = request.messages_size() > earlier_messages;
  if (has_content || !(has_results || is_system)) *request.add_messages() = std::move(message);
}

History ReadMessages(const JsonFields& fields, v1::GenerateRequest& request) {
  v1::Message system;
  system.set_role("system");
  ReadContent(fields, "system", Age::kNew, system);
  if (!system.images().empty()) fields.Fail("system", "cannot hold an image");
  if (!system.content().empty()) *request.add_messages() = std::move(system);

  History history;
  const std::vector<JsonFields> messages = fields.RequiredObjects("messages");
  const size_t first_new = FirstNewMessage(messages);
  for (size_t i = 0; i < messages.size(); ++i) {
    ReadMessage(messages[i], i < first_new ? Age::kEarlier : Age::kNew, request);
    FindReferences(messages[i].json(), history);
    const auto output = messages[i].Object("output_config");
    if (output && output->Find("effort") != nullptr) history.effort = output->String("effort");
  }
  if (request.messages().empty()) {
    fields.Fail("messages", "has no content");
  } else {
    const v1::Message& last = *request.messages().rbegin();
    request.set_continue_last_message(last.role() == "assistant" && last.tool_calls().empty());
  }
  return history;
}

// Clients offer these in passing, and the model can do without them. They rely on the tools that
// they run themselves, so one of those whose schema only Anthropic's models know is refused.
bool IsRunByAnthropic(const std::string& type) {
  constexpr const char* kPrefixes[] = {"advisor_", "code_execution_", "tool_search_tool_",
                                       "wait_",    "web_fetch_",      "web_search_"};
  return std::ranges::any_of(kPrefixes, [&](const char* start) { return type.starts_with(start); });
}

void ReadTools(const JsonFields& fields, History history, v1::GenerateRequest& request) {
  const std::optional<JsonFields> choice = fields.Object("tool_choice");
  const std::vector<JsonFields> tools = fields.Objects("tools");
  // Nothing would ever load a deferred tool that Anthropic's own search was to find.
  const bool defers = std::ranges::none_of(tools, [](const JsonFields& tool) {
    return tool.String("type").value_or("").starts_with("tool_search_tool_");
  });
  if (choice) history.referenced_tools.insert(choice->String("name").value_or(""));
  for (const JsonFields& tool : tools) {
    const std::string type = tool.String("type").value_or("custom");
    if (IsRunByAnthropic(type)) continue;
    if (type != "custom") tool.FailValue("type", type);
    const bool is_deferred = defers && tool.Bool("defer_loading").value_or(false) &&
                             !history.referenced_tools.contains(tool.RequiredString("name"));
    if (!is_deferred) ReadTool(tool, "input_schema", *request.add_tools());
  }
  if (!choice) return;
  choice->String("type") == "tool" ? RequireTool(*choice, request)
                                   : ChooseTools(*choice, "type", request);
  request.set_single_tool_call(choice->Bool("disable_parallel_tool_use").value_or(false));
}

void ReadOutputFormat(const JsonFields& fields, v1::GenerateRequest& request) {
  const std::optional<JsonFields> output = fields.Object("output_config");
  const std::optional<JsonFields> format = output ? output->Object("format") : std::nullopt;
  if (!format) return;
  if (const std::string type = format->RequiredString("type"); type != "json_schema") {
    format->FailValue("type", type);
  }
  ReadSchema(*format, request);
}

}  // namespace

absl::StatusOr<AnthropicCall> ParseAnthropicCall(std::string_view body) {
  ASSIGN_OR_RETURN(const Json object, ParseJsonObject(body, "the body"));
  absl::Status outcome;
  const JsonFields fields(object, outcome);
  AnthropicCall call{.stream = fields.Bool("stream").value_or(false)};
  fields.Refuse(kUnsupportedMessagesParameters);
  const History history = ReadMessages(fields, call.request);
  ReadTools(fields, history, call.request);
  ReadOutputFormat(fields, call.request);
  ReadReasoning(fields, call.request, history.effort);
  ReadSettings(fields, call.request);
  RETURN_IF_ERROR(outcome);
  return call;
}

absl::StatusOr<v1::TokenizeRequest> ParseAnthropicCount(std::string_view body) {
  ASSIGN_OR_RETURN(AnthropicCall call, ParseAnthropicCall(body));
  v1::TokenizeRequest count;
  count.mutable_messages()->Swap(call.request.mutable_messages());
  count.mutable_tools()->Swap(call.request.mutable_tools());
  count.set_model(call.request.model());
  count.set_chat_template_kwargs(call.request.chat_template_kwargs());
  count.set_continue_last_message(call.request.continue_last_message());
  return count;
}

}  // namespace yoke

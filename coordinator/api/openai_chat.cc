#include "coordinator/api/openai_chat.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "coordinator/api/chat_fields.h"
#include "coordinator/api/content.h"
#include "coordinator/api/custom_tools.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

bool IsCustom(const JsonFields& fields) { return fields.String("type") == "custom"; }

// The part of a tool, or of a reference to one, that has its name.
JsonFields Definition(const JsonFields& fields) {
  const std::string type = fields.String("type").value_or("function");
  if (type != "function" && type != "custom") fields.FailValue("type", type);
  return fields.RequiredObject(type);
}

// The model wrote this, so nothing in it is a reason to refuse the conversation.
void ReadFunctionCall(const Json& function, v1::ToolCall& call) {
  call.set_name(AsText(MemberOf(function, "name")));
  call.set_arguments(AsText(MemberOf(function, "arguments")));
}

void ReadToolCall(const Json& given, v1::ToolCall& call) {
  call.set_id(AsText(MemberOf(given, "id")));
  const bool is_custom = MemberOf(given, "type") == "custom";
  const Json& definition = MemberOf(given, is_custom ? "custom" : "function");
  ReadFunctionCall(definition, call);
  if (is_custom) call.set_arguments(CustomArguments(AsText(MemberOf(definition, "input"))));
}

void ReadMessage(const JsonFields& given, Age age, v1::Message& message) {
  message.set_role(given.RequiredString("role"));
  message.set_name(given.String("name").value_or(""));
  const bool is_result = message.role() == "tool" || message.role() == "function";
  if (is_result) age = Age::kEarlier;
  if (age == Age::kNew && !given.json().contains("content")) given.Fail("content", "is required");
  ReadContent(given, "content", age, message);
  if (message.content().empty()) message.set_content(given.String("refusal").value_or(""));
  // Servers disagree on the name.
  for (const char* key : {"reasoning", "reasoning_content"}) {
    const Json& text = MemberOf(given.json(), key);
    if (text.is_string() && text != "") message.set_reasoning(text.get<std::string>());
  }
  if (const Json* legacy = given.Find("function_call")) {
    ReadFunctionCall(*legacy, *message.add_tool_calls());
  }
  for (const Json& call : MemberOf(given.json(), "tool_calls")) {
    if (call.is_object()) ReadToolCall(call, *message.add_tool_calls());
  }
  message.set_tool_call_id(AsText(MemberOf(given.json(), "tool_call_id")));
}

void ReadAllowedTools(const JsonFields& allowed, v1::GenerateRequest& request) {
  ChooseTools(allowed, "mode", request);
  for (const JsonFields& tool : allowed.Objects("tools")) {
    request.add_allowed_tools(Definition(tool).RequiredString("name"));
  }
  if (request.allowed_tools().empty()) request.set_forbid_tool_calls(true);
}

}  // namespace

void ReadOpenAiMessages(const JsonFields& fields, v1::GenerateRequest& request) {
  const std::vector<JsonFields> messages = fields.RequiredObjects("messages");
  const size_t first_new = FirstNewMessage(messages);
  for (size_t i = 0; i < messages.size(); ++i) {
    ReadMessage(messages[i], i < first_new ? Age::kEarlier : Age::kNew, *request.add_messages());
  }
  // llama.cpp's clients name the part that is continued, and DeepSeek's mark the message.
  const bool is_prefix = !messages.empty() && messages.back().Bool("prefix").value_or(false);
  request.set_continue_last_message(is_prefix ||
                                    MemberOf(fields.json(), "continue_final_message").is_string() ||
                                    fields.Bool("continue_final_message").value_or(false));
  if (fields.Bool("add_generation_prompt") == false && !request.continue_last_message()) {
    fields.Fail("add_generation_prompt", "can be false only with continue_final_message");
  }
}

std::set<std::string> ReadOpenAiTools(const JsonFields& fields, v1::GenerateRequest& request) {
  std::set<std::string> custom;
  for (const JsonFields& given : fields.Objects("tools")) {
    v1::Tool& tool = *request.add_tools();
    if (IsCustom(given)) {
      const JsonFields definition = Definition(given);
      if (const auto format = definition.Object("format");
          format && format->String("type") != "text") {
        format->FailValue("type", format->RequiredString("type"));
      }
      ReadCustomTool(definition, tool);
      custom.insert(tool.name());
    } else {
      ReadTool(Definition(given), "parameters", tool);
    }
  }
  if (MemberOf(fields.json(), "tool_choice").is_string()) {
    ChooseTools(fields, "tool_choice", request);
  } else if (const auto choice = fields.Object("tool_choice")) {
    if (choice->String("type") == "allowed_tools") {
      ReadAllowedTools(choice->RequiredObject("allowed_tools"), request);
    } else {
      RequireTool(Definition(*choice), request);
    }
  }
  ReadParallelToolCalls(fields, request);
  return custom;
}

}  // namespace yoke

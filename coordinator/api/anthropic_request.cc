#include "coordinator/api/anthropic_request.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "coordinator/api/chat_fields.h"
#include "coordinator/api/content.h"
#include "coordinator/api/json_fields.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

constexpr Unsupported kUnsupportedParameters[] = {
    {"compaction"}, {"container"}, {"mcp_servers"}, {"output_format"}, {"thread"}};

void AppendLine(const std::string& line, std::string& text) {
  absl::StrAppend(&text, text.empty() ? "" : "\n", line);
}

void ReadToolUse(const JsonFields& block, v1::ToolCall& call) {
  call.set_id(block.RequiredString("id"));
  call.set_name(block.RequiredString("name"));
  call.set_arguments(block.ObjectText("input"));
}

void ReadToolResult(const JsonFields& block, v1::Message& result) {
  result.set_role("tool");
  result.set_tool_call_id(block.RequiredString("tool_use_id"));
  ReadContent(block, result);
}

// Each tool result becomes a message of its own, before one with the other blocks.
void ReadBlocks(const JsonFields& given, v1::Message message, v1::GenerateRequest& request) {
  bool has_results = false;
  for (const JsonFields& block : given.Objects("content")) {
    const std::string type = block.RequiredString("type");
    if (type == "tool_result") {
      ReadToolResult(block, *request.add_messages());
      has_results = true;
    } else if (type == "tool_use") {
      ReadToolUse(block, *message.add_tool_calls());
    } else if (type == "thinking") {
      AppendLine(block.RequiredString("thinking"), *message.mutable_reasoning());
    } else if (type != "redacted_thinking") {  // Only Anthropic can read that.
      ReadContentPart(block, message);
    }
  }
  const bool has_content = !message.content().empty() || !message.images().empty();
  if (!has_results || has_content) *request.add_messages() = std::move(message);
}

void ReadMessage(const JsonFields& given, v1::GenerateRequest& request) {
  v1::Message message;
  message.set_role(given.RequiredString("role"));
  if (message.role() != "user" && message.role() != "assistant" && message.role() != "system") {
    given.FailValue("role", message.role());
  }
  const Json* content = given.Find("content");
  if (content == nullptr) return given.Fail("content", "is required");
  if (content->is_array()) return ReadBlocks(given, std::move(message), request);
  message.set_content(ReadText(given, "content"));
  *request.add_messages() = std::move(message);
}

void ReadMessages(const JsonFields& fields, v1::GenerateRequest& request) {
  if (std::string system = ReadText(fields, "system"); !system.empty()) {
    v1::Message& message = *request.add_messages();
    message.set_role("system");
    message.set_content(std::move(system));
  }
  for (const JsonFields& given : fields.RequiredObjects("messages")) ReadMessage(given, request);
  if (!fields.ok()) return;
  const v1::Message& last = *request.messages().rbegin();
  request.set_continue_last_message(last.role() == "assistant" && last.tool_calls().empty());
}

void ReadTools(const JsonFields& fields, v1::GenerateRequest& request) {
  for (const JsonFields& tool : fields.Objects("tools")) {
    // The other types are tools that Anthropic runs, or whose schemas only its models know.
    if (const auto type = tool.String("type"); type && type != "custom") {
      tool.FailValue("type", *type);
    }
    ReadTool(tool, "input_schema", *request.add_tools());
  }
  if (const auto choice = fields.Object("tool_choice")) {
    const std::string type = choice->RequiredString("type");
    type == "tool" ? RequireTool(*choice, request) : ChooseTools(fields, type, request);
    request.set_single_tool_call(choice->Bool("disable_parallel_tool_use").value_or(false));
  }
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

void ReadThinking(const JsonFields& fields, v1::GenerateRequest& request) {
  Json variables = Json::object();
  if (const auto thinking = fields.Object("thinking")) {
    variables["enable_thinking"] = thinking->RequiredString("type") != "disabled";
  }
  if (const auto output = fields.Object("output_config")) {
    if (const auto effort = output->String("effort")) variables["reasoning_effort"] = *effort;
  }
  ReadTemplateVariables(fields, variables, request);
}

}  // namespace

absl::StatusOr<AnthropicCall> ParseAnthropicCall(std::string_view body) {
  ASSIGN_OR_RETURN(const Json object, ParseJsonObject(body, "the body"));
  absl::Status outcome;
  const JsonFields fields(object, outcome);
  AnthropicCall call{.stream = fields.Bool("stream").value_or(false)};
  fields.Refuse(kUnsupportedParameters);
  ReadMessages(fields, call.request);
  ReadTools(fields, call.request);
  ReadOutputFormat(fields, call.request);
  ReadThinking(fields, call.request);
  ReadSampling(fields, *call.request.mutable_sampling());
  ReadStops(fields, "stop_sequences", call.request);
  if (const auto count = fields.Integer("max_tokens")) call.request.set_max_tokens(*count);
  RETURN_IF_ERROR(outcome);
  return call;
}

absl::StatusOr<v1::TokenizeRequest> ParseAnthropicCount(std::string_view body) {
  ASSIGN_OR_RETURN(AnthropicCall call, ParseAnthropicCall(body));
  v1::TokenizeRequest count;
  count.mutable_messages()->Swap(call.request.mutable_messages());
  count.mutable_tools()->Swap(call.request.mutable_tools());
  count.set_chat_template_kwargs(call.request.chat_template_kwargs());
  count.set_continue_last_message(call.request.continue_last_message());
  return count;
}

}  // namespace yoke

// gpt-oss. A reply is a run of messages, each with a header that says what it is:
//   <|start|>assistant<|channel|>analysis<|message|>REASONING<|end|>
//   <|start|>assistant<|channel|>final<|message|>ANSWER
//   <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}
// The recipient may also stand before the channel. The last two end with an end token.
#include <nlohmann/json.hpp>

#include "coordinator/chat/dialect.h"
#include "coordinator/chat/json_calls.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

std::optional<std::string_view> ReadHeader(Cursor& in) {
  constexpr size_t kMaxBytes = 512;
  const size_t start = in.position();
  if (!in.Sees("<|start|>") && !in.Sees("<|channel|>")) return std::nullopt;
  for (; in.SkipToAnyOf("<\n") && in.Peek() == '<' && in.position() < start + kMaxBytes;
       in.Advance()) {
    const std::string_view header = in.Since(start);
    if (in.Take("<|message|>")) return header;
  }
  in.Rewind(start);
  return std::nullopt;
}

std::optional<OpenedCall> OpenCall(Cursor& in, const Toolbox& /*tools*/) {
  const size_t start = in.position();
  const std::string_view header = ReadHeader(in).value_or("");
  if (const size_t at = header.find("to="); at != std::string_view::npos) {
    std::string_view name = header.substr(at + 3);
    name = name.substr(0, name.find_first_of(" <"));
    if (name.starts_with("functions.")) name.remove_prefix(name.find('.') + 1);
    if (!name.empty() && in.Take("{")) {
      return OpenedCall{std::string(name), MakeJsonArgumentsReader("<|")};
    }
  }
  in.Rewind(start);
  return std::nullopt;
}

// The template joins some defaults to a string as they are.
void SpellDefaults(Json& schema) {
  if (!schema.is_structured()) return;
  if (schema.contains("default") && (schema.contains("enum") || schema.contains("oneOf")) &&
      !schema["default"].is_string()) {
    schema["default"] = DumpJson(schema["default"]);
  }
  for (Json& part : schema) SpellDefaults(part);
}

// The template takes one text with a call, refuses a result without one, and prints any effort.
void AdaptVariables(Json& variables) {
  bool follows_call = false;
  for (Json& message : variables["messages"]) {
    if (message["role"] == "assistant") follows_call = message.contains("tool_calls");
    if (message["role"] == "tool" && !follows_call) message["role"] = "user";
    if (!message.contains("reasoning_content")) continue;
    std::string thinking = message["reasoning_content"];
    if (message.contains("tool_calls") && message["content"] != "") {
      thinking += "\n\n" + std::exchange(message["content"], "").get<std::string>();
    }
    message["thinking"] = thinking;
  }
  if (variables.contains("tools")) {
    for (Json& tool : variables["tools"]) {
      if (MemberOf(tool, "function").is_object()) tool["function"].emplace("description", "");
      SpellDefaults(tool);
    }
  }
  const Json effort = MemberOf(variables, "reasoning_effort");
  if (effort == "none" || effort == "minimal") variables["reasoning_effort"] = "low";
  if (effort == "xhigh" || effort == "max") variables["reasoning_effort"] = "high";
}

}  // namespace

constinit const ChatDialect kHarmony = {
    .reasoning = {.open = "<|channel|>analysis<|message|>",
                  .close = "<|end|>",
                  .ending = "<|end|>"},
    .message_start = "<|start|>assistant",
    .find_call = [](std::string_view chat, size_t) { return chat.rfind("<|start|>assistant to="); },
    .adapt_variables = AdaptVariables,
    .open_call = OpenCall,
    .skip_header = [](Cursor& in) { return in.Take("<|end|>") || ReadHeader(in).has_value(); },
    .layout = {.open = "<|start|>assistant<|channel|>commentary to=functions.",
               .after_name = " <|constrain|>json<|message|>",
               .between = "<|end|><|start|>assistant<|channel|>commentary to=functions.",
               .other_openers = {"<|start|>assistant ", "<|channel|>analysis to"},
               .before_answer = "<|start|>assistant<|channel|>final<|message|>"},
};

}  // namespace yoke

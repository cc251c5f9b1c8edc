#include "coordinator/text/call_syntax.h"

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;
using Call = std::optional<ToolCall>;

bool MayStandOutsideJsonStrings(char byte) {
  return absl::ascii_isalnum(byte) || absl::ascii_isspace(byte) ||
         std::string_view("{}[]:,+-.\"").find(byte) != std::string_view::npos;
}

// The text up to the brace that closes an object. Models often leave line breaks and tabs in
// strings unescaped, and that is mended.
std::optional<std::string> ReadObjectText(Cursor& in) {
  if (!in.Sees({"{", "\""})) return std::nullopt;
  std::string text;
  int depth = 0;
  bool in_string = false;
  bool escaped = false;
  while (const std::optional<char> next = in.Peek()) {
    const char byte = *next;
    if (!in_string && !MayStandOutsideJsonStrings(byte)) break;
    in.Advance();
    if (in_string && absl::ascii_iscntrl(byte)) {
      absl::StrAppendFormat(&text, "\\u%04x", static_cast<int>(byte));
    } else {
      text += byte;
    }
    if (byte == '"' && !escaped) in_string = !in_string;
    escaped = byte == '\\' && !escaped;
    if (!in_string && byte == '{') ++depth;
    if (!in_string && byte == '}' && --depth == 0) return text;
  }
  return std::nullopt;
}

// Anything but an object means that `call` has no arguments that can be read.
Json ArgumentsOf(const Json& call) {
  if (call.size() == 1) return Json::object();
  const Json& arguments = MemberOf(call, call.contains("arguments") ? "arguments" : "parameters");
  if (!arguments.is_string()) return arguments;
  return ParseJsonObject(arguments.get<std::string>(), "arguments").value_or(Json());
}

// {"name": NAME, "arguments": {...}}, or with "parameters".
Call ReadJsonCall(Cursor& in, const Toolbox& tools) {
  const std::optional<std::string> text = ReadObjectText(in);
  if (!text) return std::nullopt;
  const Json call = ParseJsonObject(*text, "the call").value_or(Json());
  const Json& name = MemberOf(call, "name");
  const Json values = ArgumentsOf(call);
  if (!name.is_string() || name == "" || !values.is_object()) return std::nullopt;
  std::vector<Argument> arguments;
  for (const auto& [key, value] : values.items()) {
    arguments.push_back({key, DumpJson(value), Argument::Form::kJson});
  }
  return tools.MakeCall(name.get<std::string>(), arguments);
}

// A name inside a tag, between `before` and `after`.
std::optional<std::string> ReadName(Cursor& in, std::string_view before, std::string_view after) {
  if (!in.Take({before})) return std::nullopt;
  const size_t start = in.position();
  in.SkipToAnyOf("<>\"\n");
  std::string name(in.Since(start));
  if (name.empty() || !in.Take({after})) return std::nullopt;
  return name;
}

// Nothing is escaped in a value, so only a tag that is followed by the rest of a call ends it.
bool EndsQwenValue(Cursor& in, std::string_view value) {
  if (in.Sees({"</parameter>", "<parameter="}) || in.Sees({"</parameter>", "</function>"})) {
    return in.Take({"</parameter>"});
  }
  // The model may have left that tag out.
  return in.Sees({"</function>", "</tool_call>"}) ||
         (value.ends_with('\n') && in.Sees({"<parameter="}));
}

std::optional<std::string> ReadQwenValue(Cursor& in) {
  for (const size_t start = in.position(); in.SkipTo("<"); in.Advance()) {
    std::string_view value = in.Since(start);
    if (!EndsQwenValue(in, value)) continue;
    if (value.starts_with('\n')) value.remove_prefix(1);
    if (value.ends_with('\n')) value.remove_suffix(1);
    return std::string(value);
  }
  return std::nullopt;
}

// JSON from Qwen3, and <function=NAME><parameter=NAME>VALUE</parameter></function> from Qwen3-Coder
// and Qwen3.5.
Call ReadQwenCall(Cursor& in, bool opened, const Toolbox& tools) {
  if (opened && in.Sees({"{"})) return ReadJsonCall(in, tools);
  const std::optional<std::string> tool = ReadName(in, "<function=", ">");
  if (!tool) return std::nullopt;
  std::vector<Argument> arguments;
  while (!in.Take({"</function>"})) {
    const std::optional<std::string> name = ReadName(in, "<parameter=", ">");
    const std::optional<std::string> value = name ? ReadQwenValue(in) : std::nullopt;
    if (!value) return std::nullopt;
    arguments.push_back({*name, *value, Argument::Form::kBare});
  }
  return tools.MakeCall(*tool, arguments);
}

std::optional<Argument> ReadDeepSeekArgument(Cursor& in) {
  constexpr std::string_view kEnd = "</｜DSML｜parameter>";
  const std::optional<std::string> name = ReadName(in, "<｜DSML｜parameter name=\"", "\"");
  if (!name) return std::nullopt;
  Argument argument{.name = *name, .form = Argument::Form::kBare};
  if (in.Take({"string=\"true\""})) {
    argument.form = Argument::Form::kString;
  } else if (in.Take({"string=\"false\""})) {
    argument.form = Argument::Form::kJson;
  }
  if (!in.Take({">"})) return std::nullopt;
  const size_t start = in.position();
  if (!in.SkipTo(kEnd)) return std::nullopt;
  argument.text = in.Since(start);
  in.Take({kEnd});
  return argument;
}

Call ReadDeepSeekCall(Cursor& in, bool /*opened*/, const Toolbox& tools) {
  const std::optional<std::string> tool = ReadName(in, "<｜DSML｜invoke name=\"", "\">");
  if (!tool) return std::nullopt;
  std::vector<Argument> arguments;
  while (!in.Take({"</｜DSML｜invoke>"})) {
    std::optional<Argument> argument = ReadDeepSeekArgument(in);
    if (!argument) return std::nullopt;
    arguments.push_back(*std::move(argument));
  }
  return tools.MakeCall(*tool, arguments);
}

// Llama 3 writes JSON with no tags, so only the name of a tool tells a call from an answer.
Call ReadLlamaCall(Cursor& in, bool /*opened*/, const Toolbox& tools) {
  Call call = ReadJsonCall(in, tools);
  return call && tools.Has(call->name) ? call : std::nullopt;
}

constexpr CallSyntax kSyntaxes[] = {
    {CallForm::kQwenJson, "<", "<tool_call>", "</tool_call>", ReadQwenCall},
    {CallForm::kDeepSeek, "<", "<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>", ReadDeepSeekCall},
    {CallForm::kLlama, "{", "", ";", ReadLlamaCall},
};

}  // namespace

Call CallSyntax::Read(Cursor& in, const Toolbox& tools) const {
  Call call = read_body(in, in.Take({open}), tools);
  // The start of a closing tag at the end of the reply is no text either.
  if (call && !in.Take({close}) && in.undecided()) in.SkipRest();
  return call;
}

bool CallSyntax::Uses(std::string_view token) const {
  return open.find(token) != std::string_view::npos || token == close;
}

std::span<const CallSyntax> CallSyntaxes() { return kSyntaxes; }

}  // namespace yoke

// GLM-4.5 and later, which up to 4.6 put a line break before each tag but </arg_key> and
// </arg_value>:
//   <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
#include "coordinator/chat/dialect.h"

namespace yoke {
namespace {

using enum Tag::Kind;

// The name has no tag of its own, so it is a word that a tag follows.
Tag LexOpening(Cursor& in) {
  const size_t start = in.position();
  in.SkipToAnyOf("<{` \t\r\n");
  if (in.position() > start && (in.Sees("<") || in.Sees("{"))) {
    return {kCall, std::string(in.Since(start))};
  }
  in.Rewind(start);
  return {kBlock};
}

std::optional<Tag> Lex(Cursor& in) {
  if (in.Take("<tool_call>")) return LexOpening(in);
  if (in.Take("</tool_call>")) return Tag{kCallEnd};
  if (in.Take("</arg_value>")) return Tag{kParameterEnd};
  const std::optional<std::string> key = ReadTagName(in, "<arg_key>", "</arg_key>");
  if (key && in.Take("<arg_value>")) return Tag{kParameter, *key};
  return std::nullopt;
}

constexpr TagSyntax kTags = {
    .lex = Lex, .pads_values = false, .block_end = "</tool_call>", .call_end = "</tool_call>"};

size_t FindCall(std::string_view chat, size_t /*reply*/) {
  const size_t start = chat.rfind("<tool_call>");
  return chat.find("<arg_key>", start) != std::string_view::npos ? start : std::string_view::npos;
}

}  // namespace

constinit const ChatDialect kGlm = {
    .reasoning = {.ending = "</think>"},
    .find_call = FindCall,
    .open_call = [](Cursor& in, const Toolbox&) { return OpenTaggedCall(in, kTags); },
    .tags = &kTags,
    .layout = {.open = "<tool_call>",
               .after_name = "\n",
               .tags = ArgumentTags{.before_name = "<arg_key>",
                                    .before_string = "</arg_key>\n<arg_value>",
                                    .before_json = "</arg_key>\n<arg_value>",
                                    .end = "</arg_value>"},
               .between = "</tool_call>\n<tool_call>",
               .close = "</tool_call>"},
};

}  // namespace yoke

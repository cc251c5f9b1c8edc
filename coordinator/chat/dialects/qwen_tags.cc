// Qwen3-Coder, and Qwen3.5 and later:
//   <tool_call>
//   <function=NAME>
//   <parameter=KEY>
//   VALUE
//   </parameter>
//   </function>
//   </tool_call>
#include "coordinator/chat/dialect.h"

namespace yoke {
namespace {

// Models also quote the name, write it as an attribute, and lose the bracket after it.
std::optional<std::string> ReadNamedTag(Cursor& in, std::string_view opening) {
  const size_t start = in.position();
  if (!in.Take(opening)) return std::nullopt;
  if (in.Take("=") || in.Take("name=")) {
    in.SkipAll("\"");
    const size_t name_start = in.position();
    in.SkipToAnyOf("<>\"\n");
    std::string name(in.Since(name_start));
    in.SkipAll("\"");
    const bool lacks_bracket = in.Peek() == '\n' && name.find(' ') == std::string::npos;
    if (!name.empty() && (lacks_bracket || in.Take(">"))) return name;
  }
  in.Rewind(start);
  return std::nullopt;
}

std::optional<Tag> Lex(Cursor& in) {
  using enum Tag::Kind;
  if (in.Take("<tool_call>")) return Tag{kBlock};
  if (in.Take("</tool_call>")) return Tag{kBlockEnd};
  if (in.Take("</function>")) return Tag{kCallEnd};
  if (in.Take("</parameter>")) return Tag{kParameterEnd};
  if (const auto name = ReadNamedTag(in, "<function")) return Tag{kCall, *name};
  if (const auto name = ReadNamedTag(in, "<parameter")) return Tag{kParameter, *name};
  return std::nullopt;
}

constexpr TagSyntax kTags = {
    .lex = Lex, .pads_values = true, .block_end = "</tool_call>", .call_end = "</function>"};

size_t FindCall(std::string_view chat, size_t /*reply*/) {
  const size_t start = chat.rfind("<tool_call>");
  return chat.find("<function=", start) != std::string_view::npos ? start : std::string_view::npos;
}

}  // namespace

constinit const ChatDialect kQwenTags = {
    .find_call = FindCall,
    .open_call = [](Cursor& in, const Toolbox&) { return OpenTaggedCall(in, kTags); },
    .tags = &kTags,
    .layout = {.open = "<tool_call>",
               .before_name = "\n<function=",
               .after_name = ">\n",
               .tags = ArgumentTags{.before_name = "<parameter=",
                                    .before_string = ">",
                                    .before_json = ">",
                                    .padding = "\n",
                                    .end = "</parameter>"},
               .after_arguments = "</function>",
               .between = "\n</tool_call>\n<tool_call>",
               .close = "\n</tool_call>",
               .other_openers = {"<function="}},
};

}  // namespace yoke

// Qwen2.5, Qwen3, Granite 4 and others that follow Hermes:
//   <tool_call>
//   {"name": NAME, "arguments": {KEY: VALUE}}
//   </tool_call>
#include "coordinator/chat/dialect.h"

namespace yoke {
namespace {

// Qwen's models mix their two forms up, so both are read by the parser of the other.
constexpr TagSyntax kTags = {.lex = [](Cursor& in) { return kQwenTags.tags->lex(in); },
                             .pads_values = true,
                             .block_end = "</tool_call>",
                             .call_end = "</function>"};

}  // namespace

constinit const ChatDialect kQwenJson = {
    .find_call = [](std::string_view chat, size_t) { return chat.rfind("<tool_call>"); },
    .open_call = [](Cursor& in, const Toolbox&) { return OpenTaggedCall(in, kTags); },
    .tags = &kTags,
    .layout = {.open = "<tool_call>",
               .before_name = "\n{\n",
               .after_arguments = "\n}",
               .between = "\n</tool_call>\n<tool_call>",
               .close = "\n</tool_call>",
               .other_openers = {"<function="},
               .has_json_members = true},
};

}  // namespace yoke

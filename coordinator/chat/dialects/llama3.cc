// Llama 3, which writes no tags:
//   {"name": NAME, "parameters": {KEY: VALUE}}; {"name": ...}
#include "coordinator/chat/dialect.h"
#include "coordinator/chat/json_calls.h"

namespace yoke {

constinit const ChatDialect kLlama3 = {
    // Other models put tags of their own around the same JSON, so it must open the reply.
    .find_call = [](std::string_view, size_t reply) { return reply; },
    .open_call = [](Cursor& in, const Toolbox& tools) { return OpenJsonCall(in, tools); },
    .layout = {.open = "{",
               .before_name = "\n",
               .after_arguments = "\n}",
               .between = "\n;\n{",
               .other_openers = {R"({"name": ")", R"({"name":")",
                                 R"({"type": "function", "name": ")",
                                 R"({"type":"function","name":")"},
               .has_json_members = true},
};

}  // namespace yoke

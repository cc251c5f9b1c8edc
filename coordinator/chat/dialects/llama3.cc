// Llama 3, which writes no tags:
//   {"name": NAME, "parameters": {KEY: VALUE}}; {"name": ...}
#include "coordinator/chat/dialect.h"
#include "coordinator/chat/json_calls.h"

namespace yoke {

constinit const ChatDialect kLlama3 = {
    // Other models put tags of their own around the same JSON, so it must open the reply.
    .find_call = [](std::string_view, size_t reply) { return reply; },
    .open_call = [](Cursor& in, const Toolbox& tools) { return OpenJsonCall(in, tools); },
    .layout = {.open = "{\"name\":",
               .before_name = " ",
               .after_name = ", \"parameters\": ",
               .after_arguments = "}",
               .between = "; {\"name\":",
               .quotes_name = true},
};

}  // namespace yoke

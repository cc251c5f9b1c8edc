// Calls that are written as JSON: {"name": NAME, "arguments": {...}}, or with "parameters".
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "coordinator/chat/call_reader.h"
#include "coordinator/chat/cursor.h"

namespace yoke {

// Reads up to the call's arguments, or the whole call if they come before its name. If the object
// is no call, `in` stops where that became clear, so that a call quoted in it is passed over.
//
// After a tag that announces a call, give the tag that closes it, which may stand in for the last
// braces. Without tags only the name of a tool tells a call from an answer, so give the tools.
std::optional<OpenedCall> OpenJsonCall(Cursor& in, std::string_view closing_tag);
std::optional<OpenedCall> OpenJsonCall(Cursor& in, const Toolbox& tools);

// Moves past the JSON value that comes next, and says whether there was a whole one.
bool SkipJsonValue(Cursor& in);

// Reads an object of arguments from after its opening brace.
std::unique_ptr<CallReader> MakeJsonArgumentsReader(std::string_view closing_tag);

}  // namespace yoke

// Turns a schema's pattern into an expression over a string as the model writes it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "coordinator/grammar/grammar.h"

namespace yoke {

// An escape in a JSON string that stands for one character. Surrogates come only in pairs.
inline constexpr char kJsonEscapeRegex[] =
    R"(\\(["\\/bfnrt]|u(([0-9a-cA-Ce-fE-F][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}|)"
    R"([dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})))";

// What a JSON string can hold without an escape.
CharacterSet UnescapedJsonCharacters();

// Matches every string in which the valid `pattern` is found, with JSON's escapes if `is_json`, and
// then `closing`. It may match more: lookarounds, word boundaries and long counts are dropped, and
// `length` binds only a pattern that repeats one class. Absent for a pattern with syntax that has
// no such approximation, such as a backreference, or one that costs too much.
std::optional<Regex> PatternRegex(std::string_view pattern, CountRange length, bool is_json,
                                  std::string_view closing);

}  // namespace yoke

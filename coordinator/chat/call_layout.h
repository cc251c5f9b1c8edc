// How a chat dialect writes tool calls, as data from which a grammar is built.
#pragma once

#include <array>
#include <optional>
#include <string_view>

namespace yoke {

// Outside `padding`, a line break in these texts stands for any white space, or none.

// Arguments that are not one JSON object. Each is written as
//   before_name NAME before_string padding TEXT padding end after     if it is a string, and as
//   before_name NAME before_json JSON end after                       if it is any other value.
struct ArgumentTags {
  std::string_view before_name, before_string, before_json;
  std::string_view padding;
  std::string_view end;
  std::string_view after = "\n";
};

// A run of calls is written as
//   open CALL between CALL ... close
// where each CALL is
//   before_name NAME after_name ARGUMENTS after_arguments.
// With `has_json_members`, the name and the arguments are members of a JSON object, in any order.
struct CallLayout {
  std::string_view open;
  std::string_view before_name, after_name;
  std::optional<ArgumentTags> tags;  // Without them, the arguments are JSON.
  std::string_view after_arguments;
  std::string_view between, close;
  // What else the dialect's parser takes for the start of a call, such as an inner tag without
  // `open`. If `open` is no tag, these are the usual texts up to a tool's name. The rest are empty.
  std::array<std::string_view, 4> other_openers;
  bool has_json_members = false;
  std::string_view before_answer;  // A header that text needs, in the place of `open`.
  // If not empty, the arguments' JSON has bare keys, and its strings lie unescaped between these.
  std::string_view string_quote;
};

}  // namespace yoke

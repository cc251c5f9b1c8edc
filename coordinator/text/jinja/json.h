// Values to and from JSON.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "coordinator/text/jinja/value.h"

namespace yoke::jinja {

// The options of Python's json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string WriteJson(const Value& value, const JsonStyle& style);
Value ParseJson(std::string_view text);
Value FromJson(const nlohmann::ordered_json& json);

}  // namespace yoke::jinja

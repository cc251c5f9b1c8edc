#include "common/files/json.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "common/base/arithmetic.h"
#include "common/files/errors.h"
#include "common/files/metadata.h"

namespace yoke {
namespace {

using nlohmann::json;

constexpr size_t kMaxJsonBytes = 100 * kMib;
// Every level of nesting lengthens the key, so this also bounds the recursion.
constexpr size_t kMaxKeyBytes = 1024;

bool IsInteger(const json& value) {
  return value.is_number_unsigned() ? value.get<uint64_t>() <= std::numeric_limits<int64_t>::max()
                                    : value.is_number_integer();
}

std::optional<Metadata::Value> ToValue(const json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (IsInteger(value)) return value.get<int64_t>();
  if (value.is_number()) return value.get<double>();
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_array()) return std::nullopt;
  const auto all = [&](auto test) { return std::all_of(value.begin(), value.end(), test); };
  if (all(IsInteger)) return value.get<std::vector<int64_t>>();
  if (all(std::mem_fn(&json::is_number))) return value.get<std::vector<double>>();
  if (all(std::mem_fn(&json::is_string))) return value.get<std::vector<std::string>>();
  return std::string("[...]");
}

absl::Status Flatten(const json& object, const std::string& prefix, Metadata& out) {
  for (const auto& [name, member] : object.items()) {
    const std::string key = prefix + name;
    if (key.size() > kMaxKeyBytes) {
      return Invalid("the key %s is too long or nested too deeply", Quoted(key));
    }
    if (member.is_object()) {
      RETURN_IF_ERROR(Flatten(member, key + ".", out));
    } else if (std::optional<Metadata::Value> value = ToValue(member)) {
      if (!out.Add(key, *std::move(value))) return Invalid("the key %s occurs twice", Quoted(key));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<json> ParseJsonObject(std::string_view text) {
  if (text.size() > kMaxJsonBytes) {
    return Invalid("%d bytes of JSON are more than the limit of %d", text.size(), kMaxJsonBytes);
  }
  try {
    json object = json::parse(text);
    if (!object.is_object()) return Invalid("expected a JSON object, not %s", object.type_name());
    return object;
  } catch (const json::parse_error& error) {
    return Invalid("malformed JSON at byte %d", error.byte);
  } catch (const json::out_of_range&) {
    return Invalid("malformed JSON: a number is out of range");
  }
}

absl::StatusOr<Metadata> Metadata::FromJson(std::string_view json) {
  ASSIGN_OR_RETURN(const auto object, ParseJsonObject(json));
  Metadata metadata;
  RETURN_IF_ERROR(Flatten(object, "", metadata));
  return metadata;
}

}  // namespace yoke

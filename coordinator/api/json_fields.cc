#include "coordinator/api/json_fields.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "coordinator/service/parameter_error.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

// Never quotes a string, which may be a prompt and may be huge.
std::string Describe(const Json& value) {
  if (value.is_string()) return "a string";
  if (value.is_array()) return value.empty() ? "an empty array" : "an array";
  return value.is_object() ? "an object" : value.dump();
}

}  // namespace

std::optional<int32_t> AsInt32(const Json& value) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::floor(number) || number < std::numeric_limits<int32_t>::min() ||
      number > std::numeric_limits<int32_t>::max()) {
    return std::nullopt;
  }
  return static_cast<int32_t>(number);
}

std::string Element(const std::string& name, size_t index) {
  return absl::StrCat(name, "[", index, "]");
}

JsonFields JsonFields::Nested(const std::string& name, const Json& value) const {
  if (!value.is_object()) FailType(name, value, "an object");
  JsonFields nested(value, failure_);
  nested.prefix_ = prefix_ + name + ".";
  return nested;
}

const Json* JsonFields::Find(const std::string& key) const {
  const Json& value = MemberOf(object_, key);
  return value.is_null() ? nullptr : &value;
}

std::optional<bool> JsonFields::Bool(const std::string& key) const {
  const Json* value = Find(key);
  if (value == nullptr) return std::nullopt;
  if (value->is_boolean()) return value->get<bool>();
  FailType(key, *value, "true or false");
  return std::nullopt;
}

std::optional<int32_t> JsonFields::Integer(const std::string& key) const {
  const Json* value = Find(key);
  if (value == nullptr) return std::nullopt;
  const std::optional<int32_t> integer = AsInt32(*value);
  if (!integer) FailType(key, *value, "an integer of 32 bits");
  return integer;
}

std::optional<uint64_t> JsonFields::Bits(const std::string& key) const {
  const Json* value = Find(key);
  if (value == nullptr) return std::nullopt;
  if (value->is_number_integer()) return value->get<uint64_t>();
  FailType(key, *value, "an integer of 64 bits");
  return std::nullopt;
}

std::optional<float> JsonFields::Number(const std::string& key) const {
  const Json* value = Find(key);
  if (value == nullptr) return std::nullopt;
  if (value->is_number() && std::abs(value->get<double>()) <= std::numeric_limits<float>::max()) {
    return value->get<float>();
  }
  FailType(key, *value, value->is_number() ? "a smaller number" : "a number");
  return std::nullopt;
}

std::optional<std::string> JsonFields::String(const std::string& key) const {
  const Json* value = Find(key);
  if (value == nullptr) return std::nullopt;
  if (value->is_string()) return value->get<std::string>();
  FailType(key, *value, "a string");
  return std::nullopt;
}

std::optional<JsonFields> JsonFields::Object(const std::string& key) const {
  const Json* value = Find(key);
  if (value == nullptr) return std::nullopt;
  return Nested(key, *value);
}

std::string JsonFields::ObjectText(const std::string& key) const {
  return Object(key) && ok() ? DumpJson(*Find(key)) : "";
}

std::vector<JsonFields> JsonFields::Objects(const std::string& key) const {
  std::vector<JsonFields> objects;
  const Json* value = Find(key);
  if (value == nullptr) return objects;
  if (!value->is_array()) FailType(key, *value, "an array");
  for (size_t i = 0; i < value->size() && ok(); ++i) {
    objects.push_back(Nested(Element(key, i), (*value)[i]));
  }
  if (!ok()) objects.clear();
  return objects;
}

std::string JsonFields::RequiredString(const std::string& key) const {
  if (Find(key) == nullptr) Fail(key, "is required");
  return String(key).value_or("");
}

JsonFields JsonFields::RequiredObject(const std::string& key) const {
  if (Find(key) == nullptr) Fail(key, "is required");
  return Nested(key, MemberOf(object_, key));
}

std::vector<JsonFields> JsonFields::RequiredObjects(const std::string& key) const {
  const Json* value = Find(key);
  if (value == nullptr) {
    Fail(key, "is required");
  } else if (!value->is_array() || value->empty()) {
    FailType(key, *value, "an array of at least one object");
  }
  return Objects(key);
}

void JsonFields::Refuse(std::span<const Unsupported> parameters) const {
  for (const Unsupported& parameter : parameters) {
    const Json* value = Find(parameter.name);
    if (value == nullptr || value->empty() || *value == "") continue;
    const Json harmless = *ParseJsonValue(parameter.harmless, parameter.name);
    if (std::find(harmless.begin(), harmless.end(), *value) == harmless.end()) {
      Fail(parameter.name, "is not supported");
    }
  }
}

void JsonFields::FailValue(const std::string& key, const std::string& value) const {
  constexpr size_t kMaxBytes = 40;
  Fail(key, absl::StrCat("is \"", value.substr(0, kMaxBytes), "\", which is not supported"));
}

void JsonFields::Fail(const std::string& key, const std::string& complaint) const {
  if (ok()) failure_ = ParameterError(prefix_ + key, complaint);
}

void JsonFields::FailType(const std::string& key, const Json& value,
                          const std::string& expected) const {
  Fail(key, "must be " + expected + ", but is " + Describe(value));
}

}  // namespace yoke

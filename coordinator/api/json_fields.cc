#include "coordinator/api/json_fields.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/cord.h"

namespace yoke {
namespace {

using Json = nlohmann::json;

constexpr char kParameterKey[] = "yoke/parameter";

// Never quotes a string, which may be a prompt and may be huge.
std::string Describe(const Json& value) {
  if (value.is_string()) return "a string";
  if (value.is_array()) return value.empty() ? "an empty array" : "an array";
  return value.is_object() ? "an object" : value.dump();
}

}  // namespace

absl::Status ParameterError(const std::string& parameter, const std::string& complaint) {
  absl::Status status = absl::InvalidArgumentError(parameter + " " + complaint);
  status.SetPayload(kParameterKey, absl::Cord(parameter));
  return status;
}

std::optional<std::string> ParameterOf(const absl::Status& status) {
  const auto parameter = status.GetPayload(kParameterKey);
  if (!parameter) return std::nullopt;
  return std::string(*parameter);
}

std::optional<int32_t> AsInt32(const Json& value) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::floor(number) || number < std::numeric_limits<int32_t>::min() ||
      number > std::numeric_limits<int32_t>::max()) {
    return std::nullopt;
  }
  return static_cast<int32_t>(number);
}

JsonFields JsonFields::Nested(const std::string& name, const Json& value) const {
  if (!value.is_object()) FailType(name, value, "an object");
  JsonFields nested(value, failure_);
  nested.prefix_ = prefix_ + name + ".";
  return nested;
}

const Json* JsonFields::Find(const std::string& key) const {
  const auto found = object_.find(key);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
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

void JsonFields::Fail(const std::string& key, const std::string& complaint) const {
  if (ok()) failure_ = ParameterError(prefix_ + key, complaint);
}

void JsonFields::FailType(const std::string& key, const Json& value,
                          const std::string& expected) const {
  Fail(key, "must be " + expected + ", but is " + Describe(value));
}

}  // namespace yoke

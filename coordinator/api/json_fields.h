// Typed reading of the fields of a client's JSON.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/base/status.h"

namespace yoke {

// `value` as an integer, if it is one that fits, however it is written.
std::optional<int32_t> AsInt32(const nlohmann::ordered_json& value);

// As in "messages[2]".
std::string Element(const std::string& name, size_t index);

struct Unsupported {
  const char* name;
  // A JSON array of the values that change nothing. An empty value never does.
  const char* harmless = "[]";
};

// A view of one object. Null counts as absent. So does a field of the wrong type, which also
// records a failure, so that a caller can read many fields and check once.
class JsonFields {
 public:
  // Keeps the first failure in `failure`. Both arguments must outlive the view.
  JsonFields(const nlohmann::ordered_json& object, absl::Status& failure)
      : object_(object), failure_(failure) {}

  const nlohmann::ordered_json& json() const { return object_; }
  const nlohmann::ordered_json* Find(const std::string& key) const;
  std::optional<bool> Bool(const std::string& key) const;
  std::optional<int32_t> Integer(const std::string& key) const;
  // An integer of 64 bits, signed or not.
  std::optional<uint64_t> Bits(const std::string& key) const;
  std::optional<float> Number(const std::string& key) const;
  std::optional<std::string> String(const std::string& key) const;
  std::optional<JsonFields> Object(const std::string& key) const;
  // An object as JSON text. Empty if absent.
  std::string ObjectText(const std::string& key) const;
  // The elements of an array of objects. None if absent, or after any failure.
  std::vector<JsonFields> Objects(const std::string& key) const;

  // For these, absence is a failure, and so is an empty array.
  std::string RequiredString(const std::string& key) const;
  JsonFields RequiredObject(const std::string& key) const;
  std::vector<JsonFields> RequiredObjects(const std::string& key) const;

  // Fails if one of these has a value that would change the result.
  void Refuse(std::span<const Unsupported> parameters) const;
  void Fail(const std::string& key, const std::string& complaint) const;
  void FailType(const std::string& key, const nlohmann::ordered_json& value,
                const std::string& expected) const;
  // For a string that is not among those supported.
  void FailValue(const std::string& key, const std::string& value) const;
  bool ok() const { return failure_.ok(); }

 private:
  // A view of `value`, which this object holds as `name`.
  JsonFields Nested(const std::string& name, const nlohmann::ordered_json& value) const;

  const nlohmann::ordered_json& object_;
  absl::Status& failure_;
  std::string prefix_;
};

}  // namespace yoke

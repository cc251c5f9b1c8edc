// Typed reading of the fields of a client's JSON.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "common/status.h"

namespace yoke {

// An InvalidArgument that remembers the parameter at fault, whose name opens the message.
absl::Status ParameterError(const std::string& parameter, const std::string& complaint);
// The parameter of a ParameterError.
std::optional<std::string> ParameterOf(const absl::Status& status);

// `value` as an integer, if it is one that fits, however it is written.
std::optional<int32_t> AsInt32(const nlohmann::json& value);

// A view of one object. Null counts as absent. So does a field of the wrong type, which also
// records a failure, so that a caller can read many fields and check once.
class JsonFields {
 public:
  // Keeps the first failure in `failure`. Both arguments must outlive the view.
  JsonFields(const nlohmann::json& object, absl::Status& failure)
      : object_(object), failure_(failure) {}

  // A view of `value`, which this object holds as `name`, as in "messages[2]".
  JsonFields Nested(const std::string& name, const nlohmann::json& value) const;

  const nlohmann::json* Find(const std::string& key) const;
  std::optional<bool> Bool(const std::string& key) const;
  std::optional<int32_t> Integer(const std::string& key) const;
  // An integer of 64 bits, signed or not.
  std::optional<uint64_t> Bits(const std::string& key) const;
  std::optional<float> Number(const std::string& key) const;
  std::optional<std::string> String(const std::string& key) const;

  void Fail(const std::string& key, const std::string& complaint) const;
  void FailType(const std::string& key, const nlohmann::json& value,
                const std::string& expected) const;
  bool ok() const { return failure_.ok(); }

 private:
  const nlohmann::json& object_;
  absl::Status& failure_;
  std::string prefix_;
};

}  // namespace yoke

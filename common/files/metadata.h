// A model's settings: a GGUF file's key-value pairs, or the members of a JSON file.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "common/base/status.h"

namespace yoke {

// Getters fail with NotFound if the key is absent and there is no fallback, and with
// InvalidArgument if its value is of another kind. Either message names the key.
class Metadata {
 public:
  using Value = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>,
                             std::vector<double>, std::vector<std::string>>;
  using Values = std::map<std::string, Value, std::less<>>;

  // Members of nested objects get dotted keys, as in "rope_scaling.factor". Nulls are absent. An
  // array that holds anything but numbers alone or strings alone becomes the string "[...]".
  static absl::StatusOr<Metadata> FromJson(std::string_view json);

  // Returns false, and changes nothing, if the key is taken.
  bool Add(std::string key, Value value);

  bool Has(std::string_view key) const { return values_.contains(key); }
  const Values& values() const { return values_; }

  absl::StatusOr<bool> Flag(std::string_view key, std::optional<bool> fallback = {}) const;
  absl::StatusOr<int64_t> Integer(std::string_view key, std::optional<int64_t> fallback = {}) const;
  // Integers count as numbers.
  absl::StatusOr<double> Number(std::string_view key, std::optional<double> fallback = {}) const;
  absl::StatusOr<std::string> Text(std::string_view key,
                                   std::optional<std::string> fallback = {}) const;

  // A lone integer counts as a list of one, as "eos_token_id" may be either. The spans last as long
  // as this object.
  absl::StatusOr<std::span<const int64_t>> Integers(std::string_view key) const;
  absl::StatusOr<std::span<const std::string>> Texts(std::string_view key) const;

 private:
  Values values_;
};

// `text` from a file, made fit for a message: quoted, escaped and cut short.
std::string Quoted(std::string_view text);

}  // namespace yoke

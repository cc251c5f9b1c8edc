#include "common/files/metadata.h"

#include <array>

#include "absl/strings/escaping.h"
#include "common/files/errors.h"

namespace yoke {
namespace {

// In the order of Metadata::Value.
constexpr std::array kKinds = {"a flag",           "an integer",         "a number",
                               "a string",         "a list of integers", "a list of numbers",
                               "a list of strings"};

template <typename T>
const T* Find(const Metadata::Values& values, std::string_view key) {
  const auto found = values.find(key);
  return found == values.end() ? nullptr : std::get_if<T>(&found->second);
}

// Why `key` has no value of type T.
template <typename T>
absl::Status Mismatch(const Metadata::Values& values, std::string_view key) {
  const auto found = values.find(key);
  if (found == values.end()) return absl::NotFoundError("the key " + Quoted(key) + " is missing");
  return Invalid("the key %s should be %s, but is %s", Quoted(key),
                 kKinds[Metadata::Value(T{}).index()], kKinds[found->second.index()]);
}

template <typename T>
absl::StatusOr<T> Get(const Metadata::Values& values, std::string_view key,
                      std::optional<T> fallback) {
  if (const T* value = Find<T>(values, key)) return *value;
  if (fallback && !values.contains(key)) return *std::move(fallback);
  return Mismatch<T>(values, key);
}

}  // namespace

bool Metadata::Add(std::string key, Value value) {
  return values_.emplace(std::move(key), std::move(value)).second;
}

absl::StatusOr<bool> Metadata::Flag(std::string_view key, std::optional<bool> fallback) const {
  return Get(values_, key, fallback);
}

absl::StatusOr<int64_t> Metadata::Integer(std::string_view key,
                                          std::optional<int64_t> fallback) const {
  return Get(values_, key, fallback);
}

absl::StatusOr<double> Metadata::Number(std::string_view key,
                                        std::optional<double> fallback) const {
  if (const auto* integer = Find<int64_t>(values_, key)) return static_cast<double>(*integer);
  return Get(values_, key, fallback);
}

absl::StatusOr<std::string> Metadata::Text(std::string_view key,
                                           std::optional<std::string> fallback) const {
  return Get(values_, key, std::move(fallback));
}

absl::StatusOr<std::span<const int64_t>> Metadata::Integers(std::string_view key) const {
  if (const auto* list = Find<std::vector<int64_t>>(values_, key)) return std::span(*list);
  if (const auto* integer = Find<int64_t>(values_, key)) return std::span(integer, 1);
  return Mismatch<std::vector<int64_t>>(values_, key);
}

absl::StatusOr<std::span<const std::string>> Metadata::Texts(std::string_view key) const {
  if (const auto* list = Find<std::vector<std::string>>(values_, key)) return std::span(*list);
  // JSON's empty array has no kind, and is stored as integers.
  const auto* integers = Find<std::vector<int64_t>>(values_, key);
  if (integers != nullptr && integers->empty()) return std::span<const std::string>();
  return Mismatch<std::vector<std::string>>(values_, key);
}

std::string Quoted(std::string_view text) {
  constexpr size_t kMaxBytes = 120;
  return absl::StrFormat("\"%s%s\"", absl::CHexEscape(std::string(text.substr(0, kMaxBytes))),
                         text.size() > kMaxBytes ? "..." : "");
}

}  // namespace yoke

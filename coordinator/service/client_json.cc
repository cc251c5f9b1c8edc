#include "coordinator/service/client_json.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"

namespace yoke {
namespace {

// Copying and printing a value recurse, so deeper input could exhaust a thread's stack.
constexpr int kMaxDepth = 64;
// Each string, array and object is an allocation that is many times the size of its text.
constexpr int kMaxAllocations = 500'000;

absl::Status CheckShape(std::string_view text, const std::string& name) {
  int depth = 0;
  int allocations = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char byte = text[i];
    if (in_string) {
      if (byte == '\\') ++i;
      in_string = byte != '"';
      continue;
    }
    in_string = byte == '"';
    const bool opens = byte == '[' || byte == '{';
    if (byte == ']' || byte == '}') --depth;
    if (opens && ++depth > kMaxDepth) {
      return absl::InvalidArgumentError(
          absl::StrCat(name, " is JSON that nests deeper than ", kMaxDepth, " levels"));
    }
    if ((opens || in_string) && ++allocations > kMaxAllocations) {
      return absl::InvalidArgumentError(
          absl::StrCat(name, " has more than ", kMaxAllocations, " strings, arrays and objects"));
    }
  }
  return absl::OkStatus();
}

// The library's message less its identifier and its quotation of the input, which has no bound.
std::string Reason(const std::string& message) {
  constexpr size_t kMaxBytes = 200;
  const std::string reason = message.substr(message.find("] ") + 2, kMaxBytes);
  return reason.substr(0, reason.find("; last read"));
}

}  // namespace

template <typename Json>
absl::StatusOr<Json> ParseJsonObject(std::string_view text, const std::string& name) {
  RETURN_IF_ERROR(CheckShape(text, name));
  try {
    Json value = Json::parse(text);
    if (!value.is_object()) return absl::InvalidArgumentError(name + " must be a JSON object");
    return absl::StatusOr<Json>(absl::in_place, std::move(value));
  } catch (const typename Json::exception& error) {
    return absl::InvalidArgumentError(name + " is not valid JSON: " + Reason(error.what()));
  }
}

template absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view, const std::string&);
template absl::StatusOr<nlohmann::ordered_json> ParseJsonObject(std::string_view,
                                                                const std::string&);

}  // namespace yoke

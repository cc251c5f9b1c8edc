#include "coordinator/service/client_json.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"

namespace yoke {
namespace {

bool NestsTooDeep(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char byte = text[i];
    if (byte == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (byte == '\\') ++i;
    } else if (byte == '[' || byte == '{') {
      if (++depth > kMaxJsonDepth) return true;
    } else if (byte == ']' || byte == '}') {
      --depth;
    }
  }
  return false;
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
  if (NestsTooDeep(text)) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, " is JSON that nests deeper than ", kMaxJsonDepth, " levels"));
  }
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

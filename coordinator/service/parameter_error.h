// A refusal that remembers the parameter at fault, for the APIs whose errors have a field for it.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"

namespace yoke {

inline constexpr char kParameterKey[] = "yoke/parameter";

// A failure whose message opens with the parameter's name.
inline absl::Status ParameterError(const std::string& parameter, const std::string& complaint,
                                   absl::StatusCode code = absl::StatusCode::kInvalidArgument) {
  absl::Status status(code, absl::StrCat(parameter, " ", complaint));
  status.SetPayload(kParameterKey, absl::Cord(parameter));
  return status;
}

inline std::optional<std::string> ParameterOf(const absl::Status& status) {
  const auto parameter = status.GetPayload(kParameterKey);
  if (!parameter) return std::nullopt;
  return std::string(*parameter);
}

}  // namespace yoke

// Messages about what a model's files hold.
#pragma once

#include <filesystem>
#include <string>

#include "absl/strings/str_format.h"
#include "common/base/status.h"

namespace yoke {

template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// `failure`, with `path` before its message.
inline absl::Status InFile(const std::filesystem::path& path, const absl::Status& failure) {
  if (failure.ok()) return failure;
  return {failure.code(), absl::StrFormat("%s: %s", path.string(), failure.message())};
}

template <typename T>
absl::StatusOr<T> InFile(const std::filesystem::path& path, absl::StatusOr<T> result) {
  if (!result.ok()) return InFile(path, result.status());
  return result;
}

}  // namespace yoke

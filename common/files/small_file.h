// Files that people write, such as settings and keys.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "common/base/status.h"

namespace yoke {

// The text of a file or a pipe, without a byte order mark. A failure names `path`.
absl::StatusOr<std::string> ReadSmallFile(const std::filesystem::path& path, int64_t most_bytes);

}  // namespace yoke

// Why a file cannot be read.
#pragma once

#include <filesystem>

#include "absl/status/status.h"

namespace yoke {

// Names `path` and the `error` of a system call. If that is a lack of permission, it also gives the
// command that would grant it, since a service's user is seldom the owner of the files.
absl::Status OpenFailure(const std::filesystem::path& path, int error);

}  // namespace yoke

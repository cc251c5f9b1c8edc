#pragma once

#include <filesystem>

#include "common/base/status.h"
#include "common/files/metadata.h"

namespace yoke {

// Reads a Hugging Face settings file such as config.json, and refuses a quantised checkpoint's.
absl::StatusOr<Metadata> ReadConfig(const std::filesystem::path& path);

}  // namespace yoke

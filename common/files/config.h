#pragma once

#include <filesystem>

#include "common/files/metadata.h"
#include "common/status.h"

namespace yoke {

// Reads a Hugging Face settings file such as config.json, and refuses a quantised checkpoint's.
absl::StatusOr<Metadata> ReadConfig(const std::filesystem::path& path);

}  // namespace yoke

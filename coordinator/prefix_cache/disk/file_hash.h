// Tells weights apart by all of their bytes, without reading them at every start.
#pragma once

#include <filesystem>
#include <functional>

#include "common/base/status.h"
#include "coordinator/prefix_cache/content_hash.h"

namespace yoke {

// Gets the bytes that are done, on the calling thread. A failure ends the hashing.
using HashProgress = std::function<absl::Status(int64_t)>;

// Hashes `file` on several threads, and notes the result in `folder`. The note serves for as long
// as the file's inode, size and times stay the same. Fails, naming the file, if it cannot be read
// or changes meanwhile.
absl::StatusOr<ContentHash> HashFile(const std::filesystem::path& file,
                                     const std::filesystem::path& folder,
                                     const HashProgress& progress);

}  // namespace yoke

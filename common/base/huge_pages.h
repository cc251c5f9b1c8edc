// Anonymous memory on huge pages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "common/base/status.h"

namespace yoke {

using Mapping = std::unique_ptr<std::byte[], std::function<void(std::byte*)>>;

// Zeroed, aligned to a huge page, and taken only as it is touched. Nothing accessible lies beside
// it, so the kernel merges it with no other mapping. Fails with ResourceExhausted, which with
// `overcommits` it does not do merely because RAM could not hold all of it.
absl::StatusOr<Mapping> MapHugePages(int64_t bytes, bool overcommits = false);

}  // namespace yoke

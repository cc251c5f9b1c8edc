// The back end for x86-64 processors.
#pragma once

#include <memory>
#include <vector>

#include "kernels/backend.h"

namespace yoke {

// Computes on one thread for each of `cpus`, pinned to it; the caller is the first of them. An
// entry of -1 gives a thread that is not pinned.
absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(const std::vector<int>& cpus);

}  // namespace yoke

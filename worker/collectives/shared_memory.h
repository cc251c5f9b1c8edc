// Collectives between CPU ranks, through shared memory.
#pragma once

#include <memory>

#include "worker/collectives/collectives.h"

namespace yoke {

// All ranks pass a descriptor of one file, which memfd_create made for them and nobody has written
// to or sized. The caller keeps `fd`, and may close it. An all-reduce adds the ranks in order. When
// one rank aborts or destroys its end, every rank's waits fail.
absl::StatusOr<std::unique_ptr<Collectives>> MakeSharedMemoryCollectives(int fd, int rank,
                                                                         int ranks);

}  // namespace yoke

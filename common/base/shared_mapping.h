// Memory that several processes share through a descriptor.
#pragma once

#include <sys/mman.h>

#include <cerrno>

#include "common/base/huge_pages.h"

namespace yoke {

// Maps the first `bytes` of `file` for reading and writing. The descriptor may then be closed.
inline absl::StatusOr<Mapping> MapShared(int file, int64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map shared memory");
  return Mapping(static_cast<std::byte*>(data),
                 [bytes](std::byte* start) { munmap(start, bytes); });
}

}  // namespace yoke

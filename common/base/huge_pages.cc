#include "common/base/huge_pages.h"

#include <sys/mman.h>

#include <cerrno>
#include <system_error>

#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"

namespace yoke {

absl::StatusOr<Mapping> MapHugePages(int64_t bytes, bool overcommits) {
  constexpr int64_t kHugePageBytes = 2 * kMib;
  const auto failure = [bytes] {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "cannot allocate %d bytes of RAM: %s", bytes, std::generic_category().message(errno)));
  };
  const size_t reserved_bytes = bytes + 2 * kHugePageBytes;
  void* reserved = mmap(nullptr, reserved_bytes, PROT_NONE,
                        MAP_PRIVATE | MAP_ANONYMOUS | (overcommits ? MAP_NORESERVE : 0), -1, 0);
  if (reserved == MAP_FAILED) return failure();
  const auto skipped = kHugePageBytes - reinterpret_cast<uintptr_t>(reserved) % kHugePageBytes;
  Mapping mapping(static_cast<std::byte*>(reserved) + skipped,
                  [=](std::byte*) { munmap(reserved, reserved_bytes); });
  if (mprotect(mapping.get(), bytes, PROT_READ | PROT_WRITE) != 0) return failure();
  madvise(mapping.get(), bytes, MADV_HUGEPAGE);  // Only a hint.
  return mapping;
}

}  // namespace yoke

#include "worker/collectives/shm_hint.h"

#include <sys/statvfs.h>

#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"

namespace yoke {

std::optional<ShmRoom> RoomOfShm() {
  struct statvfs facts{};
  if (statvfs("/dev/shm", &facts) != 0) return std::nullopt;
  return ShmRoom{static_cast<int64_t>(facts.f_bavail * facts.f_frsize),
                 static_cast<int64_t>(facts.f_blocks * facts.f_frsize)};
}

std::string ShmHint(const std::string& detail, const std::optional<ShmRoom>& room) {
  constexpr int64_t kAmpleBytes = 256 * kMib;
  if (!room) return "; it may need /dev/shm, which is missing";
  if (room->free_bytes >= kAmpleBytes && detail.find("/dev/shm") == std::string::npos) return "";
  return absl::StrFormat(
      "; the likely cause is /dev/shm, with %d of %d MiB free: enlarge it (for Docker, "
      "--shm-size=1g)",
      room->free_bytes / kMib, room->size_bytes / kMib);
}

}  // namespace yoke

// Without peer-to-peer access NCCL passes data through /dev/shm, which containers keep small.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace yoke {

struct ShmRoom {
  int64_t free_bytes = 0;
  int64_t size_bytes = 0;
};

// None if there is no /dev/shm.
std::optional<ShmRoom> RoomOfShm();

// What to add to a system error that NCCL explains with `detail`. Empty if /dev/shm is no suspect.
std::string ShmHint(const std::string& detail, const std::optional<ShmRoom>& room);

}  // namespace yoke

// How a device hands work to a host thread in the middle of a step, and later adds the result. The
// device numbers its requests from 1.
//
// What the device posts goes to memory from Backend::AllocateHost, in words of 4 or 8 bytes that
// are never zero, and the host zeroes each word as it takes it. So the words may arrive in any
// order, and the device needs no fence, which would take a round trip over PCIe.
#pragma once

#include <chrono>
#include <cstdint>

#include "kernels/operands.h"
#include "kernels/portable.h"

namespace yoke {

// Long enough for a host that reads from a slow disk.
inline constexpr std::chrono::seconds kHostTimeout{120};

// The device runs on after a request that needs no result, but by fewer than this many.
inline constexpr uint32_t kMostOpenRequests = 64;

// In host memory.
struct HostSignals {
  // The device sets this if a wait timed out or met `closed`. Its results are then void.
  alignas(128) uint32_t gave_up;

  // The host writes these.
  alignas(128) uint32_t finished;  // The last request that it is done with.
  uint32_t closed;
};

// The device's own, in its memory. It starts out zeroed.
struct LinkState {
  uint32_t posted;    // The number of the last request,
  uint32_t closed;    // of the last that AddHostRows has dealt with,
  uint32_t finished;  // and of the last that the host is known to be done with.
  bool has_result;    // Whether the host computes anything for the last request.
  bool gave_up;
  uint64_t started_at;   // When the device began its own part of that request,
  uint32_t nanoseconds;  // and how long that took, if known.
};

struct HostLink {
  HostSignals* signals = nullptr;
  LinkState* state = nullptr;
  Rows result;  // In host memory. Valid once `finished` has reached the request.
};

// Numbers wrap around.
YOKE_PORTABLE bool HasReached(uint32_t number, uint32_t goal) {
  return static_cast<int32_t>(number - goal) >= 0;
}

// The request that the host must have finished before the device goes on.
YOKE_PORTABLE uint32_t AwaitedRequest(const LinkState& state) {
  return state.has_result ? state.posted : state.posted + 1 - kMostOpenRequests;
}

// Asks for the rows of a table that each row's last tokens select.
struct LookupRequest {
  static constexpr int32_t kTokenOffset = 2;

  HostLink link;
  // In host memory: [rows][length] tokens plus kTokenOffset, the row's own last. A position before
  // the sequence has the token -1, and a padding row is a sequence of one zero.
  int32_t* tokens = nullptr;
  int length = 0;

  YOKE_PORTABLE int32_t WordAt(int index, const RowPlace* places, const TokenTable& table) const {
    const RowPlace place = places[index / length];
    const int back = length - 1 - index % length;
    if (place.slot < 0) return kTokenOffset - (back > 0 ? 1 : 0);
    if (back > place.position) return kTokenOffset - 1;
    return kTokenOffset +
           table.tokens[int64_t{place.slot} * table.slot_stride + place.position - back];
  }
};

}  // namespace yoke

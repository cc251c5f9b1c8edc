// How a device requests a layer's offloaded experts from the host in the middle of a step. All of
// this lies in memory from Backend::AllocateHost. The device numbers its requests from 1, and each
// side writes a request's number only after the data that goes with it.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

#include "kernels/operands.h"

namespace yoke {

// Long enough for a host that reads its experts from a slow disk.
inline constexpr std::chrono::seconds kMissTimeout{120};

// One word, so that the device reads all of it at once.
struct alignas(8) MissResponse {
  uint32_t number;
  uint16_t placements;
  uint16_t fetches : 15;  // The first placements, which must be fetched.
  uint16_t host_computes : 1;
};

// `fetch.to` is the expert's slot, or null if the device is to leave the expert out.
struct Placement {
  Fetch fetch;
  int64_t expert;
};

struct MissChannel {
  // The device writes these.
  alignas(128) uint32_t requested;
  uint32_t gave_up;      // A wait timed out or met `closed`, so the results are void.
  uint32_t nanoseconds;  // From the last response until the device had done its part.
  uint32_t fetched;      // The last request whose fetches are done, if it `is_overlapped`.

  // The host writes these.
  alignas(128) MissResponse response;
  uint32_t computed;
  uint32_t closed;
  alignas(128) Placement placements[kMaxExperts];  // One for each expert that a row chose.
};

struct MissRequest {
  MissChannel* channel = nullptr;
  Choice* choices = nullptr;  // [rows][experts per row]. Valid once `requested` is written,
  Rows inputs;                // and so are these, which are normed.
  Rows outputs;  // The host's part of each row's weighted sum. Valid once `computed` is written.
  bool is_overlapped = false;  // The other compute stream has work to do during the fetches.
};

static_assert(sizeof(MissResponse) == 8 && sizeof(MissChannel) <= kMissChannelBytes);

}  // namespace yoke

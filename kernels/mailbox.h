// How a device asks the host for a layer's experts in the middle of a step. All of this lies in
// memory from Backend::AllocateHost. The device numbers its questions from 1, and each side writes
// a question's number only after the data that goes with it.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

#include "kernels/operands.h"

namespace yoke {

// Long enough for a host that reads its experts from a slow disk.
inline constexpr std::chrono::seconds kMailTimeout{120};

// One word, so that the device reads all of it at once.
struct alignas(8) Answer {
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

struct Mailbox {
  // The device writes these.
  alignas(128) uint32_t asked;
  uint32_t gave_up;      // A wait timed out or met `closed`, so the results are void.
  uint32_t nanoseconds;  // From the last answer until the device had done its part.
  uint32_t fetched;      // The last question whose fetches are done, if Mail::is_staggered.

  // The host writes these.
  alignas(128) Answer answer;
  uint32_t computed;
  uint32_t closed;
  alignas(128) Placement placements[kMaxExperts];  // One for each expert that a row chose.
};

struct Mail {
  Mailbox* box = nullptr;
  Choice* choices = nullptr;  // [rows][experts per row], with the question.
  Rows inputs;                // Normed, with the question.
  Rows outputs;               // The host's part of each row's weighted sum, with `computed`.
  bool is_staggered = false;  // The other queue has work to do during the fetches.
};

static_assert(sizeof(Answer) == 8 && sizeof(Mailbox) <= kMailboxBytes);

}  // namespace yoke

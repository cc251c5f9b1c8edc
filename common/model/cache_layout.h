// The buffers that come with an expert cache, which the planner budgets and the worker allocates.
#pragma once

#include "common/model/rank_layout.h"

namespace yoke {

// Streamed experts arrive in two bays in turn, and are repacked into a third.
inline constexpr int kBays = 3;

struct CacheLayout {
  int64_t slot_bytes = 0;   // The largest, which is the size of those in bays and in staging.
  int layer_experts = 0;    // The most that the rank computes in a layer.
  int least_slots = 0;      // That the cache must have of each size,
  int64_t least_bytes = 0;  // and its least size.
  int bay_slots = 0;
  int staging_slots = 0;  // For experts on their way from the file.

  // Offsets on the device.
  int64_t tables = 0;  // [queues, layers, experts] pointers
  int64_t bays = 0;
  int64_t device_bytes = 0;

  // Offsets in page-locked RAM.
  int64_t mailboxes = 0;  // One for each queue.
  int64_t choices = 0;    // [own rows, experts per row]
  int64_t inputs = 0;     // [own rows, hidden] floats
  int64_t outputs = 0;    // Likewise.
  int64_t forecast = 0;   // [kMostWindowRows][experts] floats
  int64_t staging = 0;
  int64_t host_bytes = 0;

  OpLimits host_limits;  // Of the CPU back end that computes misses.

  // The slots of each bay that a step of `rows` borrows, if it can have `spare_bytes` for them. 0
  // if those would be no larger than the rank's own.
  int BorrowedBaySlots(int rows, int64_t spare_bytes) const;

  // What such a step would borrow, with its bays, from an ample cache.
  int64_t WantedLoanBytes(const RankLayout& layout, int rows) const;
};

CacheLayout LayOutCache(const RankLayout& layout, const v1::Plan& plan);

// The most rows of a step in which an exact plan fetches experts as they are chosen.
int MostExactRows(const v1::Plan& plan);

}  // namespace yoke

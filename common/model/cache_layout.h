// The buffers that come with an expert cache, which the planner budgets and the worker allocates.
#pragma once

#include "common/model/rank_layout.h"

namespace yoke {

// Streamed experts arrive in two staging buffers in VRAM in turn, and are repacked into a third.
inline constexpr int kStagingBuffers = 3;

struct CacheLayout {
  int64_t slot_bytes = 0;   // The largest. Staging and bounce buffers have slots of this size.
  int layer_experts = 0;    // The most that the rank computes in a layer.
  int least_slots = 0;      // That the cache must have of each size,
  int64_t least_bytes = 0;  // and its least size.
  int staging_buffer_slots = 0;
  int bounce_slots = 0;  // In page-locked RAM, for experts that come from the file.

  // Offsets on the device.
  int64_t tables = 0;  // [compute streams, layers, experts] pointers
  int64_t staging_buffers = 0;
  int64_t device_bytes = 0;

  // Offsets in page-locked RAM.
  int64_t miss_channels = 0;  // One for each compute stream.
  int64_t choices = 0;        // [own rows, experts per row]
  int64_t inputs = 0;         // [own rows, hidden] floats
  int64_t outputs = 0;        // Likewise.
  int64_t forecast = 0;       // [kMaxVerifyRows][experts] floats
  int64_t bounce_buffers = 0;
  int64_t host_bytes = 0;

  OpLimits host_limits;  // Of the CPU back end that computes misses.

  // The slots of each staging buffer that a step of `rows` borrows from the cache, if it can have
  // `spare_bytes` for them. 0 if those would be no larger than the dedicated ones.
  int BorrowedStagingSlots(int rows, int64_t spare_bytes) const;

  // What such a step would borrow, with its staging buffers, from an ample cache.
  int64_t WantedLoanBytes(const RankLayout& layout, int rows) const;
};

CacheLayout LayOutCache(const RankLayout& layout, const v1::Plan& plan);

// The most rows of a step in which an exact plan fetches experts as they are chosen.
int MostExactRows(const v1::Plan& plan);

}  // namespace yoke

// The buffers that come with an expert cache, which the planner budgets and the worker allocates.
#pragma once

#include "common/model/rank_layout.h"

namespace yoke {

// Streamed experts arrive in two staging buffers in VRAM in turn, and are repacked into a third.
inline constexpr int kStagingBuffers = 3;

struct CacheLayout {
  // Room for the structs of kernels/miss_channel.h.
  static constexpr int64_t kChannelBytes = int64_t{320} * 1024;
  static constexpr int64_t kStateBytes = int64_t{12} * 1024;
  static constexpr int64_t kOutboxBytes = 2048;
  // A larger batch chooses too many experts for a forecast to be of use.
  static constexpr int kMostForecastRows = 32;

  int64_t slot_bytes = 0;   // The largest. Staging and bounce buffers have slots of this size.
  int layer_experts = 0;    // The most that the rank computes in a layer.
  int least_slots = 0;      // That the cache must have of each size,
  int64_t least_bytes = 0;  // and its least size.
  int staging_buffer_slots = 0;
  int bounce_slots = 0;  // In page-locked RAM, for experts that come from the file.

  // Offsets on the device.
  int64_t table = 0;  // [layers, experts] pointers to slots
  int64_t state = 0;
  int64_t forecast = 0;  // [kMostForecastRows, experts] floats
  int64_t staging_buffers = 0;
  int64_t device_bytes = 0;

  // Offsets in page-locked RAM.
  int64_t channel = 0;
  int64_t missed = 0;   // [own rows, experts per row] pairs of a row and an expert
  int64_t inputs = 0;   // [own rows, hidden] floats
  int64_t outputs = 0;  // Likewise.
  int64_t outbox = 0;
  int64_t table_copy = 0;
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

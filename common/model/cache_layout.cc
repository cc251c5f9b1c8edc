#include "common/model/cache_layout.h"

#include <algorithm>
#include <limits>
#include <map>

#include "common/program/packer.h"
#include "proto/plan.pb.h"

namespace yoke {
namespace {

// Dedicated staging buffers take VRAM from the expert cache, so keep them small.
constexpr int kExpertsPerStagingSlot = 20;
constexpr int64_t kMostStagingBytes = 32 * kMib;
constexpr int64_t kMostBounceBytes = 128 * kMib;

// Staging buffers must keep PCIe busy while attention runs. From this many rows on they hold a
// whole layer.
constexpr int64_t kRowsForWholeLayer = 4096;

}  // namespace

int CacheLayout::BorrowedStagingSlots(int rows, int64_t spare_bytes) const {
  const int64_t experts = layer_experts * std::min<int64_t>(rows, kRowsForWholeLayer);
  const int64_t wanted = std::max(DivideUp(experts, kStagingBuffers * kRowsForWholeLayer),
                                  int64_t{2} * staging_buffer_slots);
  const auto slots =
      static_cast<int>(std::min(wanted, spare_bytes / (kStagingBuffers * slot_bytes)));
  return slots > staging_buffer_slots ? slots : 0;
}

int64_t CacheLayout::WantedLoanBytes(const RankLayout& layout, int rows) const {
  return LayOutLoan(layout, rows).bytes +
         kStagingBuffers * slot_bytes *
             BorrowedStagingSlots(rows, std::numeric_limits<int64_t>::max());
}

int MostExactRows(const v1::Plan& plan) { return std::max(plan.parallel(), kMostRowsWithoutWaves); }

CacheLayout LayOutCache(const RankLayout& layout, const v1::Plan& plan) {
  const OpLimits& limits = layout.limits;
  CacheLayout cache{.slot_bytes = kAlignmentBytes, .layer_experts = 1};
  std::map<int64_t, int> held_by_size;
  for (const ExpertShard& shard : layout.weights.experts) {
    cache.slot_bytes = std::max(cache.slot_bytes, shard.slot.bytes);
    cache.layer_experts = std::max({cache.layer_experts, shard.held.size(), shard.shared.size()});
    held_by_size[shard.slot.bytes] += shard.held.size();
  }
  cache.least_slots =
      plan.exact() ? std::min(cache.layer_experts, MostExactRows(plan) * limits.experts_per_row)
                   : 1;
  for (const auto& [bytes, held] : held_by_size) {
    cache.least_bytes += bytes * std::min(held, cache.least_slots);
  }
  if (plan.exact()) {  // Its chunks have one size.
    cache.least_bytes = std::max(cache.least_bytes, LayOutLoan(layout, plan.step_rows()).bytes);
  }
  const auto slots_within = [&](int64_t bytes, int most) {
    return std::max(static_cast<int>(std::min<int64_t>(bytes / cache.slot_bytes, most)), 1);
  };
  cache.staging_buffer_slots =
      slots_within(kMostStagingBytes, cache.layer_experts / kExpertsPerStagingSlot);
  cache.bounce_slots = std::max(
      2 * slots_within(kMostBounceBytes / 2, DivideUp(cache.layer_experts, kStagingBuffers)),
      cache.least_slots);

  const int64_t table_bytes =
      std::ssize(layout.weights.experts) * limits.experts * int64_t{sizeof(void*)};
  Packer device;
  cache.table = device.Take(table_bytes);
  cache.state = device.Take(CacheLayout::kStateBytes);
  cache.forecast = device.Take(kWordBytes * CacheLayout::kMostForecastRows * limits.experts);
  cache.staging_buffers =
      device.Take(cache.slot_bytes * kStagingBuffers * cache.staging_buffer_slots);
  cache.device_bytes = device.bytes();

  const int64_t row_bytes = limits.hidden * int64_t{sizeof(float)};
  Packer host;
  cache.channel = host.Take(CacheLayout::kChannelBytes);
  cache.missed = host.Take(kChoiceBytes * limits.rows * limits.experts_per_row);
  cache.inputs = host.Take(row_bytes * limits.rows);
  cache.outputs = host.Take(row_bytes * limits.rows);
  cache.outbox = host.Take(CacheLayout::kOutboxBytes);
  cache.table_copy = host.Take(table_bytes);
  cache.bounce_buffers = host.Take(cache.slot_bytes * cache.bounce_slots);
  cache.host_bytes = host.bytes();

  cache.host_limits = {.rows = limits.rows,
                       .hidden = limits.hidden,
                       .experts = limits.experts,
                       .experts_per_row = limits.experts_per_row,
                       .expert_width = limits.expert_width};
  return cache;
}

}  // namespace yoke

#include "worker/offload/cpu_prefetcher.h"

#include <algorithm>

namespace yoke {
namespace {

// Returns the bytes read before `is_due` said to stop.
template <typename IsDue>
int64_t Read(const std::byte* data, int64_t bytes, const IsDue& is_due) {
  constexpr int64_t kLineBytes = 64;
  constexpr int64_t kBytesPerCheck = 1024;
  constexpr int kIntoSecondLevel = 2;
  for (int64_t at = 0; at < bytes; at += kLineBytes) {
    if (at % kBytesPerCheck == 0 && is_due()) return at;
    __builtin_prefetch(data + at, 0, kIntoSecondLevel);
  }
  return bytes;
}

}  // namespace

// A thread reads the same part of each matrix as it would multiply.
void CpuPrefetcher::Prefetch(std::span<const int> ids, int rows, absl::FunctionRef<bool()> is_due) {
  ids_.clear();
  bytes_ = 0;
  for (const int id : ids) {
    const bool has_room = ids_.size() < std::min(rows * kMostExpertsPerRow, kMostExperts);
    if (has_room && store_.Locked(id) != nullptr) ids_.push_back(id);
  }
  if (ids_.empty()) return;
  const HostExpertStore::Layer& layer = store_.LayerOf(ids_[0]);
  const int64_t ends[] = {0, layer.shape.up.offset_bytes, layer.shape.down.offset_bytes,
                          layer.slot_bytes};
  const int threads = store_.threads().threads();
  store_.threads().Run(threads, [&](int task, int /*thread*/) {
    int64_t read = 0;
    for (const int id : ids_) {
      for (size_t part = 0; part + 1 < std::size(ends); ++part) {
        const int64_t bytes = (ends[part + 1] - ends[part]) / threads;
        read += Read(store_.LockedOnHost(id) + ends[part] + task * bytes, bytes, is_due);
      }
    }
    bytes_.fetch_add(read, std::memory_order_relaxed);
  });
}

int64_t CpuPrefetcher::PrefetchedBytes(int id) const {
  const auto found = std::ranges::find(ids_, id);
  if (found == ids_.end()) return 0;
  const int64_t slot_bytes = store_.LayerOf(id).slot_bytes;
  return std::clamp<int64_t>(bytes_ - (found - ids_.begin()) * slot_bytes, 0, slot_bytes);
}

}  // namespace yoke

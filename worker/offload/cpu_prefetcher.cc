#include "worker/offload/cpu_prefetcher.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "kernels/sampling_math.h"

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

// Those with the lowest scores come first, since the others are the ones worth fetching.
void CpuPrefetcher::ChooseExperts(const HostExpertStore::Layer& layer) {
  const size_t experts = store_.layer_experts();
  const size_t rows = logits_.size() / experts;
  ids_.clear();
  ranked_.resize(experts);
  for (size_t row = 0; row < rows; ++row) {
    std::iota(ranked_.begin(), ranked_.end(), 0);
    std::ranges::nth_element(ranked_, ranked_.begin() + experts_per_row_ - 1, std::greater(),
                             [&](int i) { return OrderedBits(logits_[row * experts + i]); });
    for (const int expert : std::span(ranked_).first(experts_per_row_)) {
      const int id = layer.first_id + expert;
      const bool is_missed = cache_.Find(id) == nullptr && store_.Locked(id) != nullptr;
      if (is_missed && std::ranges::count(ids_, id) == 0) ids_.push_back(id);
    }
  }
  logits_.clear();
  std::ranges::sort(ids_, {}, [&](int id) { return cache_.Score(id); });
  ids_.resize(std::min({ids_.size(), rows * kMostExpertsPerRow, kMostExperts}));
}

// A thread reads the same part of each matrix as it would multiply.
void CpuPrefetcher::Prefetch(const HostExpertStore::Layer& layer, uint32_t& word, uint32_t value) {
  ChooseExperts(layer);
  bytes_ = 0;
  if (ids_.empty()) return;
  const int64_t ends[] = {0, layer.shape.up.offset_bytes, layer.shape.down.offset_bytes,
                          layer.slot_bytes};
  const auto is_due = [&] {
    return std::atomic_ref(word).load(std::memory_order_relaxed) != value;
  };
  const int threads = store_.threads().threads();
  store_.threads().Run(threads, [&](int task, int /*thread*/) {
    int64_t read = 0;
    for (const int id : ids_) {
      for (size_t part = 0; part + 1 < std::size(ends); ++part) {
        const int64_t bytes = (ends[part + 1] - ends[part]) / threads;
        read += Read(store_.Locked(id) + ends[part] + task * bytes, bytes, is_due);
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

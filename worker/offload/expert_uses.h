// How many rows have chosen each expert. Any thread may call it.
#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

namespace yoke {

class ExpertUses {
 public:
  // Adds the counts of a pass, layer after layer, and clears them.
  void Collect(std::span<int32_t> counts) {
    const std::lock_guard lock(mutex_);
    totals_.resize(counts.size());
    int32_t any = 0;
    for (size_t i = 0; i < counts.size(); ++i) {
      any |= counts[i];
      totals_[i] += std::exchange(counts[i], 0);
    }
    if (any != 0) has_changed_ = true;
  }

  // Empty if nothing has been collected since the last call.
  std::vector<int64_t> Totals() {
    const std::lock_guard lock(mutex_);
    return std::exchange(has_changed_, false) ? totals_ : std::vector<int64_t>();
  }

  void Forget() {
    const std::lock_guard lock(mutex_);
    totals_.clear();
    has_changed_ = false;
  }

 private:
  std::mutex mutex_;
  std::vector<int64_t> totals_;
  bool has_changed_ = false;
};

}  // namespace yoke

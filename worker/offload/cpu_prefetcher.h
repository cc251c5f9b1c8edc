// Expert prefetching on the CPU. While the GPU runs attention, the cores read the experts that the
// next layer is predicted to miss into their L2 caches, so that they later compute them without
// waiting for RAM.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "worker/offload/host_expert_store.h"

namespace yoke {

class CpuPrefetcher {
 public:
  explicit CpuPrefetcher(const HostExpertStore& store) : store_(store) {}

  // Reads the first of `ids`, which are of one layer, for a step of `rows`. Stops when `is_due`,
  // which any thread may call.
  void Prefetch(std::span<const int> ids, int rows, absl::FunctionRef<bool()> is_due);

  // Of an expert, by the last call.
  int64_t PrefetchedBytes(int id) const;

 private:
  // More would evict each other, or not be read in time.
  static constexpr size_t kMostExpertsPerRow = 3;
  static constexpr size_t kMostExperts = 6;

  const HostExpertStore& store_;
  std::vector<int> ids_;
  std::atomic<int64_t> bytes_ = 0;  // Of those, in their order.
};

}  // namespace yoke

// Splits a layer's misses between fetching over PCIe and computing on the CPU, so that both end at
// the same time.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "common/base/op_limits.h"

namespace yoke {

// Starts from assumed rates, and follows those of real layers.
class MissBalancer {
 public:
  struct Miss {
    int rows = 1;
    double prefetched_part = 0;  // Of its bytes, in the CPU's caches.
  };

  MissBalancer(double pcie_bytes_per_second, double cores_bytes_per_second);

  // Returns how many of the first misses to fetch, in a step of `rows`.
  int Split(std::span<const Miss> misses, int most_fetches, int64_t expert_bytes, int rows = 1);

  // Up to this many misses of a decode step are better left to the CPU alone, without a wait for
  // Split: the device then runs its hits at once, and PCIe brings the next layer's experts.
  int MostUnaskedMisses(int64_t expert_bytes, int rows) const;

  double CpuSeconds(std::span<const Miss> misses, int64_t expert_bytes) const;

  // The CPU took `seconds` to compute `misses`.
  void NoteCpu(std::span<const Miss> misses, int64_t expert_bytes, double seconds);
  // The device took `seconds` to fetch and then to compute its experts, for a step of `rows`.
  void NoteDevice(int rows, int64_t fetched_bytes, double seconds);

 private:
  struct Division {
    int fetches = 0;
    double seconds = 0;
  };

  double CpuCost(const Miss& miss) const;
  Division Fastest(std::span<const Miss> misses, int most_fetches, int64_t expert_bytes,
                   int rows) const;

  // In seconds for each byte.
  double fetch_cost_;
  double first_row_cost_;
  double further_row_cost_;
  std::array<double, kMaxVerifyRows> device_seconds_;  // Of 1, 2, ... rows without a fetch.
  // Layers with misses since each side last had one.
  int layers_without_fetch_ = 0;
  int layers_without_cpu_ = 0;
};

}  // namespace yoke

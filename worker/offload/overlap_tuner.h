// Finds out, for each size of verify batch, whether dual-batch overlap pays. It hides the expert
// misses, but reads the other weights twice. Any thread may call it.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <optional>

#include "common/base/op_limits.h"

namespace yoke {

class OverlapTuner {
 public:
  struct Timing {
    int rows = 0;
    bool is_overlapped = false;
    double seconds = 0;
    int64_t missed_bytes = 0;
  };

  // PCIe and the CPU together serve misses at about that rate.
  explicit OverlapTuner(double bytes_per_second) : bytes_per_second_(bytes_per_second) {}

  // Whether to overlap the next such batch. The way that seems slower is tried now and then.
  bool Choose(int rows);
  void Note(const Timing& timing);

 private:
  struct Size {
    int64_t batches = 0;
    double saving = 0;  // The part of a batch's time that overlapping saves.
    std::optional<Timing> last;
  };

  const double bytes_per_second_;
  std::mutex mutex_;
  std::array<Size, kMaxVerifyRows> sizes_;  // Guarded by mutex_.
};

}  // namespace yoke

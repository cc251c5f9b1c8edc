// Finds out, for each size of window, whether staggering pays. It hides the misses, but reads the
// other weights twice. Any thread may call it.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <optional>

#include "common/base/op_limits.h"

namespace yoke {

class StaggerChooser {
 public:
  struct Window {
    int rows = 0;
    bool is_staggered = false;
    double seconds = 0;
    int64_t missed_bytes = 0;
  };

  // The bus and the cores together serve misses at about that rate.
  explicit StaggerChooser(double bytes_per_second) : bytes_per_second_(bytes_per_second) {}

  // Whether to stagger the next such window. The way that seems slower is tried now and then.
  bool Choose(int rows);
  void Note(const Window& window);

 private:
  struct Size {
    int64_t windows = 0;
    double saving = 0;  // The part of a window's time that staggering saves.
    std::optional<Window> last;
  };

  const double bytes_per_second_;
  std::mutex mutex_;
  std::array<Size, kMostWindowRows> sizes_;  // Guarded by mutex_.
};

}  // namespace yoke

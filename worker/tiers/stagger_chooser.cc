#include "worker/tiers/stagger_chooser.h"

#include <algorithm>
#include <utility>

namespace yoke {
namespace {

constexpr int kFirstTrials = 12;  // Windows that take the two ways in turn.
constexpr int kWindowsPerTrial = 64;
constexpr double kRate = 1.0 / 8;
// One window that loses its core must not decide.
constexpr double kMostSaving = 0.3;

}  // namespace

bool StaggerChooser::Choose(int rows) {
  const std::lock_guard lock(mutex_);
  Size& size = sizes_[rows - 1];
  const int64_t number = size.windows++;
  if (number < kFirstTrials) return number % 2 == 0;
  return (size.saving >= 0) != (number % kWindowsPerTrial == 0);
}

// Times drift with the context and the topic, so only neighbours are compared, less their misses.
void StaggerChooser::Note(const Window& window) {
  const std::lock_guard lock(mutex_);
  Size& size = sizes_[window.rows - 1];
  const std::optional<Window> last = std::exchange(size.last, window);
  if (!last || last->is_staggered == window.is_staggered) return;
  const Window& staggered = window.is_staggered ? window : *last;
  const Window& whole = window.is_staggered ? *last : window;
  const auto more_bytes = static_cast<double>(whole.missed_bytes - staggered.missed_bytes);
  const double saved = whole.seconds - staggered.seconds - more_bytes / bytes_per_second_;
  const double part = 2 * saved / (whole.seconds + staggered.seconds);
  size.saving += kRate * (std::clamp(part, -kMostSaving, kMostSaving) - size.saving);
}

}  // namespace yoke

#include "worker/offload/overlap_tuner.h"

#include <algorithm>
#include <utility>

namespace yoke {
namespace {

constexpr int kFirstTrials = 12;  // Batches that take the two ways in turn.
constexpr int kBatchesPerTrial = 64;
constexpr double kRate = 1.0 / 8;
// One batch whose thread was descheduled must not decide.
constexpr double kMostSaving = 0.3;

}  // namespace

bool OverlapTuner::Choose(int rows) {
  const std::lock_guard lock(mutex_);
  Size& size = sizes_[rows - 1];
  const int64_t number = size.batches++;
  if (number < kFirstTrials) return number % 2 == 0;
  return (size.saving >= 0) != (number % kBatchesPerTrial == 0);
}

// Times drift with the context and the topic, so only consecutive batches are compared, corrected
// for their misses.
void OverlapTuner::Note(const Timing& timing) {
  const std::lock_guard lock(mutex_);
  Size& size = sizes_[timing.rows - 1];
  const std::optional<Timing> last = std::exchange(size.last, timing);
  if (!last || last->is_overlapped == timing.is_overlapped) return;
  const Timing& overlapped = timing.is_overlapped ? timing : *last;
  const Timing& whole = timing.is_overlapped ? *last : timing;
  const auto more_bytes = static_cast<double>(whole.missed_bytes - overlapped.missed_bytes);
  const double saved = whole.seconds - overlapped.seconds - more_bytes / bytes_per_second_;
  const double part = 2 * saved / (whole.seconds + overlapped.seconds);
  size.saving += kRate * (std::clamp(part, -kMostSaving, kMostSaving) - size.saving);
}

}  // namespace yoke

#include "worker/collectives/stopwatch.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <limits>

#include "worker/graph_keys.h"

namespace yoke {

absl::StatusOr<double> Stopwatch::Time(const std::function<void()>& work) {
  constexpr double kLongEnoughSeconds = 0.005;
  constexpr int kMostRepeats = 256;
  work();  // Kernels load and NCCL connects on first use, which must not fall within a capture.
  for (int repeats = 1;; repeats *= 4) {
    ASSIGN_OR_RETURN(const double seconds, TimeGraph([&] {
                       for (int i = 0; i < repeats; ++i) work();
                     }));
    ASSIGN_OR_RETURN(const double mean_seconds, MeanOverRanks(seconds));
    if (mean_seconds >= kLongEnoughSeconds || repeats == kMostRepeats) return seconds / repeats;
  }
}

absl::StatusOr<double> Stopwatch::MeanOverRanks(double value) {
  auto term = static_cast<float>(value / ranks_);
  backend_.CopyIn(&term, word_.get(), sizeof(term));
  if (ranks_ > 1) collectives_->Run({Exchange::Kind::kAllReduce}, word_.get(), sizeof(term));
  backend_.CopyOut(word_.get(), &term, sizeof(term));
  RETURN_IF_ERROR(backend_.Finish());
  if (ranks_ > 1) RETURN_IF_ERROR(collectives_->status());
  return term;
}

// The best of a few runs, of which the first also captures.
absl::StatusOr<double> Stopwatch::TimeGraph(const std::function<void()>& work) {
  using Clock = std::chrono::steady_clock;
  constexpr int kRuns = 3;
  static std::atomic<int> graphs = 0;
  const int key = TimingKey(graphs++);
  double best_seconds = std::numeric_limits<double>::max();
  for (int run = 0; run < kRuns; ++run) {
    const Clock::time_point start = Clock::now();
    backend_.LaunchGraph(key, work);
    RETURN_IF_ERROR(backend_.Finish());
    const std::chrono::duration<double> time = Clock::now() - start;
    best_seconds = std::min(best_seconds, time.count());
  }
  return best_seconds;
}

}  // namespace yoke

// Times work on all ranks at once.
#pragma once

#include <functional>

#include "worker/collectives/collectives.h"

namespace yoke {

// All ranks make the same calls. They repeat the work equally often, so it may hold exchanges.
class Stopwatch {
 public:
  // The ranks confer through `collectives`, which is null if there is only one. `word` is memory of
  // `backend` for one float.
  Stopwatch(Backend& backend, Collectives* collectives, int ranks, Buffer word)
      : backend_(backend), collectives_(collectives), ranks_(ranks), word_(std::move(word)) {}

  // The seconds that `work` takes on this rank, as one of many in a graph.
  absl::StatusOr<double> Time(const std::function<void()>& work);

  // The same bits on all ranks. Also lines them up.
  absl::StatusOr<double> MeanOverRanks(double value);

 private:
  absl::StatusOr<double> TimeGraph(const std::function<void()>& work);

  Backend& backend_;
  Collectives* collectives_;
  int ranks_;
  Buffer word_;
};

}  // namespace yoke

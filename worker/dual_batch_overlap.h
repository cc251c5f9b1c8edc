// Dual-batch overlap: runs a verify batch as two micro-batches in two streams, the second a block
// behind the first. While the host serves one's expert misses, the device computes the other.
#pragma once

#include <optional>

#include "common/model/flow.h"
#include "common/program/program.h"
#include "worker/runner/runner.h"

namespace yoke {

class DualBatchOverlap {
 public:
  // Empty unless each block has one owner, and the rank's are whole layers in a row.
  static std::optional<DualBatchOverlap> For(const Flow& flow, int rank);

  // Each size of batch is captured once.
  static constexpr int kRows[] = {2, 4, 8};

  // Captures the size of `pass`, whose rows are padding. No other rank takes part.
  void Prepare(const Program& forward, const Pass& pass) const;

  // Does what RunOps does with the program, for a batch of a size that has been prepared.
  void Run(const Program& forward, const Pass& pass) const;

 private:
  explicit DualBatchOverlap(Interval segments) : segments_(segments) {}

  // These take only the rank's own layers.
  void LaunchHalves(const Program& forward, const Pass& pass) const;
  void RunHalves(const Program& forward, const Pass& pass) const;

  Interval segments_;  // Of those layers.
};

}  // namespace yoke

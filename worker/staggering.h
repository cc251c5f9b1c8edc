// Runs a window as two halves, the second half a block behind the first. While the host serves one
// half's misses, the device computes the other.
#pragma once

#include <optional>

#include "worker/models/model.h"

namespace yoke {

class Staggering {
 public:
  // Empty unless each block has one holder, and the rank's are whole layers in a row.
  static std::optional<Staggering> For(const Flow& flow, int rank);

  // Each size of window is captured once.
  static constexpr int kRows[] = {2, 4, 8};

  // Captures the size of `pass`, a window of padding. No other rank takes part.
  void Prepare(const Model& model, const Pass& pass) const;

  // Does what Model::Run does, for a window of a size that has been prepared.
  void Run(const Model& model, const Pass& pass) const;

 private:
  Staggering(Interval layers, int rank);

  // These take only the rank's own layers.
  void ReplayHalves(const Model& model, const Pass& pass) const;
  void RunHalves(const Model& model, const Pass& pass) const;

  Interval layers_;  // The rank's.
  int rank_;
  Flow alone_;  // Of those layers, without the exchange after them.
};

}  // namespace yoke

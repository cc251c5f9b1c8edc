// Adds the rows that the host has read from the n-gram table to the streams.
#pragma once

#include <vector>

#include "kernels/rowwise/convolution.h"
#include "kernels/rowwise/streams.h"
#include "worker/layers/layer_block.h"

namespace yoke {

class NgramBlock {
 public:
  NgramBlock(const ModelSource& source, const NgramShare& share);

  bool is_held() const { return !projections_.empty(); }

  // Each holder of the mixer that follows does all of this to its own streams.
  void AddTo(const Pass& pass) const;

 private:
  std::vector<Matrix> projections_;  // The keys, and the value.
  rowwise::AddLookup add_;
  rowwise::Convolution convolution_;
  HistoryShare inputs_;
};

}  // namespace yoke

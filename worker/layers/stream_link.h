// How a block reads and writes a residual of several streams.
#pragma once

#include "kernels/rowwise/streams.h"
#include "worker/layers/layer_block.h"

namespace yoke {

class StreamLink {
 public:
  StreamLink(const ModelSource& source, const StreamsShare& share);

  // Runs `block` on a blend of the streams, and adds its output to them.
  void AddTo(const Pass& pass, const LayerBlock& block) const;

  // Only the blend, which is taken from `working`. With one stream, that is the residual itself.
  Rows Read(Backend& backend, int rows, Rows residual, Workspace working) const;

 private:
  struct Blend {
    Rows rows;
    rowwise::StreamFactors* factors;
  };

  Blend TakeBlend(Workspace& working) const;
  void Read(Backend& backend, int rows, Rows residual, Workspace working, const Blend& blend) const;
  void ReadByGates(Backend& backend, int rows, const rowwise::Streams& streams, Workspace working,
                   const Blend& blend) const;

  StreamsShape shape_;
  int hidden_;
  float epsilon_;
  // Either these,
  const float* norm_;
  Matrix down_, inject_, up_;
  int rank_;
  bool injects_;
  // or these.
  Matrix mixes_;
  const float* scales_;
  const float* bases_;
};

}  // namespace yoke

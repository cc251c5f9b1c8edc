// What mixers and feed-forward blocks have in common.
#pragma once

#include <vector>

#include "kernels/rowwise/heads.h"
#include "worker/layers/pass.h"
#include "worker/layers/weight_loader.h"

namespace yoke {

// What a rank's share of the layers is loaded from.
struct ModelSource {
  const ModelSpec& spec;
  const WeightsLayout& layout;
  WeightLoader& loader;
  const std::vector<int>& cpus;  // See MakeCpuBackend.
  rowwise::Rope rope;
  rowwise::Rope compressed_rope;
};

// A rank's share of a block, with the norm before it.
class LayerBlock {
 public:
  virtual ~LayerBlock() = default;

  // Adds `scale` times the block's output to a residual of one stream.
  void AddTo(const Pass& pass, float scale = 1) const {
    if (pass.relay.holds()) Run(pass, pass.working, pass.residual, pass.relay.Term(scale));
    pass.relay.EndBlock();
  }

  // Whether the block chooses experts, on which all of its holders must agree.
  virtual bool routes() const { return false; }

  // Only for a rank that holds a share. `input` may be the rows of `out`.
  virtual void Run(const Pass& pass, Workspace working, Rows input, const Sum& out) const = 0;

 protected:
  LayerBlock(const ModelSource& source, const Placed& norm)
      : epsilon_(source.spec.norm_epsilon), norm_(source.loader.LoadVector(norm)) {}

  Normed Norm(Rows input) const { return {input, norm_, epsilon_, norm_ != nullptr}; }

  float epsilon_;

 private:
  const float* norm_;  // Null if the model has none there.
};

}  // namespace yoke

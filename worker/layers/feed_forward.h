// The two kinds of SwiGLU feed-forward block.
#pragma once

#include "worker/layers/layer_block.h"

namespace yoke {

class DenseBlock final : public LayerBlock {
 public:
  DenseBlock(const ModelSource& source, int layer);

  bool is_held() const { return gate_.rows > 0; }

  void Run(const Pass& pass, Workspace /*working*/, Rows input, const Sum& out) const override {
    Run(pass, Norm(input), out);
  }
  void Run(const Pass& pass, const Normed& input, const Sum& out) const;

 private:
  DenseBlock(const ModelSource& source, const DenseShare& share, float limit);

  Matrix gate_, up_, down_;
  const float* output_gate_;  // May be null. If not, the input must need no norm.
  float limit_;
};

// Without slots.
Experts ShapeOfExperts(const LayerSpec& layer, const ExpertsShare& share);

// Routed experts, and the shared expert if the model has one.
class ExpertsBlock final : public LayerBlock {
 public:
  ExpertsBlock(const ModelSource& source, int layer);

  bool routes() const override { return true; }
  void Run(const Pass& pass, Workspace working, Rows input, const Sum& out) const override;

 private:
  // Returns whether the rank has any.
  bool RunRouted(const Pass& pass, const Normed& input, const Sum& out) const;

  int layer_;
  Router router_;
  Experts experts_;
  float routed_scale_;
  bool has_shared_;  // On any rank.
  DenseBlock shared_;
};

}  // namespace yoke

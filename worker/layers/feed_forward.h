// The two kinds of SwiGLU feed-forward block, each with the norm before it. AddTo adds `scale`
// times the block's output to the residual.
#pragma once

#include "worker/layers/pass.h"
#include "worker/layers/weight_loader.h"

namespace yoke {

class DenseBlock {
 public:
  DenseBlock(const ModelSpec& model, const DenseShare& share, WeightLoader& loader);

  void AddTo(const Pass& pass, float scale = 1) const;

 private:
  const float* norm_;
  float epsilon_;
  Matrix gate_, up_, down_;
};

// Without slots.
Experts ShapeOfExperts(const LayerSpec& layer, const ExpertsShare& share);

class ExpertsBlock {
 public:
  ExpertsBlock(const ModelSpec& model, int layer, const ExpertsShare& share, WeightLoader& loader);

  void AddTo(const Pass& pass, float scale = 1) const;

 private:
  int layer_;
  const float* norm_;
  float epsilon_;
  Router router_;
  Experts experts_;
};

}  // namespace yoke

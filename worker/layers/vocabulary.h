// A rank's rows of the embedding and of the output head.
#pragma once

#include "worker/layers/pass.h"
#include "worker/layers/weight_loader.h"

namespace yoke {

class Vocabulary {
 public:
  Vocabulary(const ModelSpec& model, const WeightsLayout& layout, WeightLoader& loader);

  // Starts the residual, on all ranks.
  void Embed(const Pass& pass) const;

  // Applies the final norm to `rows` rows of `hidden`, and fills this rank's columns of `logits`.
  void Project(Backend& backend, int rows, Rows hidden, Rows logits) const;

 private:
  Interval tokens_;
  float embedding_scale_;
  float epsilon_;
  Matrix embedding_;
  const float* norm_;
  Matrix head_;
};

}  // namespace yoke

// The frequencies of rotary position embeddings.
#pragma once

#include "common/architectures/model_reader.h"
#include "common/architectures/model_spec.h"

namespace yoke {

double ReadRopeBase(ModelReader& reader);

RopeSpec PlainRope(int turned_values, double base);

struct ScaledRope {
  RopeSpec rope;
  double context = 0;  // That YaRN extends the model to.
};

// With YaRN or Llama 3's scaling where the model has it. Any other scaling fails in `reader`.
ScaledRope ReadScaledRope(ModelReader& reader, int turned_values, double base);

}  // namespace yoke

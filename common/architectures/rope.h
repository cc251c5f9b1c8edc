// The frequencies of rotary position embeddings.
#pragma once

#include <vector>

#include "common/architectures/model_reader.h"

namespace yoke {

// head_width / 2 radians per position, with Llama 3's scaling where the model has it. Any other
// scaling, and turning only part of a head, fail in `reader`.
std::vector<float> ReadRopeFrequencies(ModelReader& reader, int head_width);

}  // namespace yoke

// Weights as floats, on the host.
#pragma once

#include <cstddef>
#include <span>

#include "common/weight_type.h"

namespace yoke {

// Fills `weights`, whose size is a multiple of CutWeights(type), from blocks in the file's layout.
void Dequantise(WeightType type, const std::byte* blocks, std::span<float> weights);

}  // namespace yoke

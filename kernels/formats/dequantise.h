// Weights as floats, on the host.
#pragma once

#include <cstddef>
#include <span>

#include "common/base/weight_type.h"

namespace yoke {

// Fills `weights` from whole blocks in the file's layout. A block of a float type is one weight.
void Dequantise(WeightType type, const std::byte* blocks, std::span<float> weights);

}  // namespace yoke

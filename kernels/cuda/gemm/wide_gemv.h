// The GEMV for float matrices whose rows are too long to stage in shared memory, such as those that
// mix hyper-connections. It works in float32, in one order on every card.
#pragma once

#include "kernels/cuda/launcher.h"
#include "kernels/operands.h"

namespace yoke::cuda {

struct GemvInput;  // staged_input.cuh

// Multiplies `rows` vectors of `input`, from number `first_vector` on. Each output reads its whole
// vector, so this suits only matrices with few rows.
void WideGemv(Launcher& launcher, int rows, const GemvInput& input, int first_vector,
              const Matrix& matrix, const Sum& sum);

}  // namespace yoke::cuda

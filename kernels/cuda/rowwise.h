// Runs the ops of kernels/rowwise, with a warp or a block for a team.
#pragma once

#include "kernels/cuda/launcher.h"
#include "kernels/operands.h"

namespace yoke {
struct RowOp;
}

namespace yoke::cuda {

// Operands are float16 rows.
void Apply(Launcher& launcher, const Batch& batch, const RowOp& op);

}  // namespace yoke::cuda

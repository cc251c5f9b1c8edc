// Kernels that treat each row alone. Those named in kernels/ops.h have the contract given there.
#pragma once

#include "kernels/cuda/launcher.h"
#include "kernels/operands.h"

namespace yoke::cuda {

void Embed(Launcher& launcher, const Batch& batch, const TokenTable& tokens, const Matrix& table,
           int first_token, float scale, Rows out);

void GatherRows(Launcher& launcher, int rows, const int32_t* indices, Rows input, Rows out);

// Writes the normalised rows as float16.
void Normalise(Launcher& launcher, int rows, const Normed& input, void* out);

// The traits that come from how the kernels on the current device were compiled, or why none of
// them can run there.
absl::StatusOr<DeviceTraits> TraitsOfRunningCode();

}  // namespace yoke::cuda

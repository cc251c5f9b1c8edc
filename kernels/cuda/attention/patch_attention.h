// Attention among an image's patches.
#pragma once

#include "kernels/cuda/queue.h"
#include "kernels/images.h"

namespace yoke::cuda {

// Has the contract of Ops::AttendPatches. `out` is float16 rows.
void AttendPatches(Queue& queue, const PatchHeads& heads, int first, int rows, void* out);

}  // namespace yoke::cuda

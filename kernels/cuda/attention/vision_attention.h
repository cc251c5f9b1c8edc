// The vision encoder's attention, among an image's patches.
#pragma once

#include "kernels/cuda/launcher.h"
#include "kernels/images.h"

namespace yoke::cuda {

// Has the contract of Ops::AttendPatches. `out` is float16 rows.
void AttendPatches(Launcher& launcher, const PatchHeads& heads, int first, int rows, void* out);

}  // namespace yoke::cuda

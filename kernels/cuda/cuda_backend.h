// The back end for NVIDIA GPUs.
#pragma once

#include <memory>
#include <string>

#include "kernels/backend.h"

namespace yoke {

// Opens the GPU with this UUID ("GPU-..."), or the first one if `uuid` is empty, and makes it the
// calling thread's device. Fails with NotFound if there is no driver or no such GPU, and with
// FailedPrecondition and the reason if the GPU cannot run this build.
absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(const std::string& uuid);

}  // namespace yoke

// What worker/rates.h needs to measure a GPU. The kernels exist only to be timed, and each runs in
// the stream of a CUDA back end.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/backend.h"

namespace yoke::cuda {

// Reads all of `zeros`, which came from Backend::Allocate. `bytes` is a multiple of 1 MiB.
void ReadZeros(Backend& backend, std::byte* zeros, int64_t bytes);

void DoNothing(Backend& backend);

// On the calling thread's device, or 0 if the driver does not say.
int64_t FreeVramBytes();

}  // namespace yoke::cuda

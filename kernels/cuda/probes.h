// Kernels that exist only to be timed. Each joins the queue of a CUDA back end.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/backend.h"

namespace yoke::cuda {

// Reads all of `zeros`, which came from Backend::Allocate. `bytes` is a multiple of 1 MiB.
void ReadZeros(Backend& backend, std::byte* zeros, int64_t bytes);

void DoNothing(Backend& backend);

}  // namespace yoke::cuda

// A gated hyper-connection for the few rows of a decode step, in two kernels.
#pragma once

#include "kernels/cuda/launcher.h"
#include "kernels/rowwise/hyper_connections.h"

namespace yoke::cuda {

// Has the contract of Ops::FuseGatedStreams. It takes only quantised weights.
bool FuseGatedStreams(Launcher& launcher, int rows, const GatedStreams& problem,
                      std::span<std::byte> scratch);

}  // namespace yoke::cuda

// The device's side of kernels/miss_channel.h. `state` is kMissChannelBytes of VRAM that start out
// zeroed.
#pragma once

#include "kernels/cuda/gemm/gemv.h"
#include "kernels/miss_channel.h"

namespace yoke::cuda {

// These have the contracts of the ops of the same names.
void RequestExperts(Launcher& launcher, const Batch& batch, const Normed& input,
                    const RouterLogits& router, const Experts& experts, const MissRequest& request,
                    void* state);
void AddHostExperts(Launcher& launcher, int rows, const MissRequest& request, float scale, Rows sum,
                    void* state);

}  // namespace yoke::cuda

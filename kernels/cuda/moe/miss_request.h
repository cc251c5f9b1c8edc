// The device's side of kernels/host_link.h and kernels/miss_channel.h.
#pragma once

#include "kernels/cuda/gemm/gemv.h"
#include "kernels/miss_channel.h"

namespace yoke::cuda {

// These have the contracts of the ops of the same names.
void RequestExperts(Launcher& launcher, const Batch& batch, const Normed& input,
                    const RouterLogits& router, const Experts& experts, const MissRequest& request);
void RequestLookup(Launcher& launcher, const Batch& batch, const TokenTable& tokens,
                   const LookupRequest& request);
void AddHostRows(Launcher& launcher, int rows, const HostLink& link, const Sum& sum);

}  // namespace yoke::cuda

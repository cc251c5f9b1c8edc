// The device's side of kernels/mailbox.h. `state` is kMailboxBytes of VRAM that start out zeroed.
#pragma once

#include "kernels/cuda/gemm/matvec.h"
#include "kernels/mailbox.h"

namespace yoke::cuda {

// These have the contracts of the ops of the same names.
void AskForExperts(Queue& queue, const Batch& batch, const Normed& input,
                   const RouterLogits& router, const Experts& experts, const Mail& mail,
                   void* state);
void AddHostExperts(Queue& queue, int rows, const Mail& mail, float scale, Rows sum, void* state);

}  // namespace yoke::cuda

// Ops::GatedDeltaRule for the prefill chunks of a batch.
#pragma once

#include "kernels/cuda/launcher.h"
#include "kernels/rowwise/gated_delta_rule.h"

namespace yoke::cuda {

// `scratch` is CudaScratchLayout::delta_chunks.
void DeltaRuleForPrefills(Launcher& launcher, const Batch& batch, const DeltaRule& rule,
                          std::byte* scratch);

}  // namespace yoke::cuda

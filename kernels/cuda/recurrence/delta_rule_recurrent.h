// Ops::GatedDeltaRule token by token, for a chunk that is too short for tensor cores to pay, and
// may have a checkpoint at each row.
#pragma once

#include <span>

#include "kernels/cuda/launcher.h"
#include "kernels/rowwise/gated_delta_rule.h"

namespace yoke::cuda {

// `prefill` has at most kMaxVerifyRows rows, and `checkpoints` are those within it.
void DeltaRuleForShortChunk(Launcher& launcher, const Batch& batch, const DeltaRule& rule,
                            const PrefillChunk& prefill,
                            std::span<const StateCheckpoint> checkpoints);

// For a batch with `verify_checkpoints`.
void DeltaRuleForVerifyBatch(Launcher& launcher, const Batch& batch, const DeltaRule& rule);

}  // namespace yoke::cuda

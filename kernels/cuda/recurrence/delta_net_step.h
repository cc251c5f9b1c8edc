// A gated delta net between its projections, in one kernel, for a decode or a verify batch.
#pragma once

#include "kernels/cuda/launcher.h"
#include "kernels/rowwise/gated_delta_rule.h"
#include "kernels/rowwise/heads.h"

namespace yoke::cuda {

// Has the contract of Ops::FuseDeltaNet.
bool DeltaNetStep(Launcher& launcher, const Batch& batch, const rowwise::PrepareDelta& prepare,
                  const rowwise::FinishHeads& finish);

}  // namespace yoke::cuda

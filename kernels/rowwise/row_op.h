// The ops that Ops::Apply takes. See team.h for how one is written.
#pragma once

#include <variant>

#include "kernels/rowwise/convolution.h"
#include "kernels/rowwise/gated_delta_rule.h"
#include "kernels/rowwise/heads.h"
#include "kernels/rowwise/hyper_connections.h"
#include "kernels/rowwise/mtp.h"
#include "kernels/rowwise/plain.h"
#include "kernels/rowwise/routing.h"
#include "kernels/rowwise/sequences.h"
#include "kernels/rowwise/vision.h"

namespace yoke {
namespace rowwise {

using AnyOp =
    std::variant<Normalise, SoftCap, Pack, GateOperand, SaveHistory, CheckpointHistory, Halt,
                 Rescore, NormStreams, GateStreams, WeighStreams, WriteStreams, AddNgrams,
                 AddConvolution, PrepareDelta, StepDelta, PrepareHeads, PoolBlocks, FinishHeads,
                 JoinWithPrevious, CutPatches, PlacePatches, AddBiases, LayerNorm, Gelu,
                 StorePatchHeads, RepeatRows, LayerNormInPlace, CopyIndices>;

}  // namespace rowwise

struct RowOp {
  template <class Op>
  RowOp(const Op& any) : op(any) {}  // NOLINT(google-explicit-constructor)

  rowwise::AnyOp op;
};

}  // namespace yoke

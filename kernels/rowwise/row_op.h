// The ops that Ops::Apply takes. See team.h for how one is written.
#pragma once

#include <variant>

#include "kernels/rowwise/convolution.h"
#include "kernels/rowwise/delta.h"
#include "kernels/rowwise/drafting.h"
#include "kernels/rowwise/heads.h"
#include "kernels/rowwise/plain.h"
#include "kernels/rowwise/routing.h"
#include "kernels/rowwise/sequences.h"
#include "kernels/rowwise/streams.h"
#include "kernels/rowwise/vision.h"

namespace yoke {
namespace rowwise {

using AnyOp =
    std::variant<Normalise, Pack, GateOperand, Remember, RememberMarks, Halt, Rescore, NormStreams,
                 GateStreams, WeighStreams, WriteStreams, AddLookup, AddConvolution, PrepareDelta,
                 StepDelta, PrepareHeads, PoolBlocks, FinishHeads, JoinWithPrevious, CutPatches,
                 PlacePatches, AddBiases, LayerNorm, Gelu, StorePatchHeads, RepeatRows>;

}  // namespace rowwise

struct RowOp {
  template <class Op>
  RowOp(const Op& any) : op(any) {}  // NOLINT(google-explicit-constructor)

  rowwise::AnyOp op;
};

}  // namespace yoke

#include "worker/layers/stream_link.h"

#include "kernels/rowwise/row_op.h"

namespace yoke {

static_assert(sizeof(rowwise::StreamFactors) == kStreamFactorFloats * sizeof(float));

StreamLink::StreamLink(const ModelSource& source, const StreamsShare& share)
    : shape_(source.spec.streams),
      hidden_(source.spec.hidden),
      epsilon_(source.spec.norm_epsilon),
      norm_(source.loader.LoadVector(share.norm)),
      down_(source.loader.LoadMatrix(share.down)),
      inject_(source.loader.LoadMatrix(share.inject)),
      up_(source.loader.LoadMatrix(share.up)),
      rank_(share.rank),
      injects_(share.injects),
      mixes_(source.loader.LoadMatrix(share.mixes)),
      scales_(source.loader.LoadVector(share.scales)),
      bases_(source.loader.LoadVector(share.bases)) {}

StreamLink::Blend StreamLink::TakeBlend(Workspace& working) const {
  return {working.Take(hidden_),
          reinterpret_cast<rowwise::StreamFactors*>(working.Take(kStreamFactorFloats).data)};
}

void StreamLink::AddTo(const Pass& pass, const LayerBlock& block) const {
  Workspace working = pass.working;
  const Rows output = working.Take(hidden_);
  const Blend blend = TakeBlend(working);
  if (pass.relay.holds()) Read(pass.backend, pass.batch.rows, pass.residual, working, blend);
  // Each rank blends its own copy of the streams, and near a tie, rounding decides the routing.
  if (block.routes()) pass.relay.AgreeOn(blend.rows);
  if (pass.relay.holds()) block.Run(pass, working, blend.rows, {output, false});
  pass.relay.EndBlock(output, [&](bool keep) {
    pass.backend.Apply(
        pass.batch,
        rowwise::WriteStreams{
            {pass.residual, shape_.count, hidden_}, output, blend.factors, mixes_.rows > 0, keep});
  });
}

Rows StreamLink::Read(Backend& backend, int rows, Rows residual, Workspace working) const {
  if (shape_.count == 1) return residual;
  const Blend blend = TakeBlend(working);
  Read(backend, rows, residual, working, blend);
  return blend.rows;
}

void StreamLink::Read(Backend& backend, int rows, Rows residual, Workspace working,
                      const Blend& blend) const {
  const rowwise::Streams streams = {residual, shape_.count, hidden_};
  if (mixes_.rows == 0) return ReadByGates(backend, rows, streams, working, blend);
  const Rows mixes = working.Take(mixes_.rows);
  backend.Project(rows, {residual, nullptr, epsilon_}, {&mixes_, 1}, mixes);
  backend.Apply({rows}, rowwise::WeighStreams{streams, mixes, scales_, bases_,
                                              shape_.balancing_rounds, shape_.epsilon,
                                              mixes_.rows > shape_.count ? blend.factors : nullptr,
                                              blend.rows});
}

void StreamLink::ReadByGates(Backend& backend, int rows, const rowwise::Streams& streams,
                             Workspace working, const Blend& blend) const {
  const Rows low = working.Take(down_.rows + inject_.rows);
  const Rows injections = injects_ ? ColumnsOf(low, rank_) : Rows();
  const Rows gates = working.Take(streams.rows.width);
  const Operand normed = backend.NewOperand(streams.rows.width);
  backend.Apply({rows}, rowwise::NormStreams{streams, norm_, epsilon_, blend.factors, normed});
  backend.ProjectInto(rows, normed, down_, {low, false});
  if (inject_.rows > 0) backend.ProjectInto(rows, normed, inject_, {injections, false});
  const Operand activated = backend.NewOperand(up_.columns);
  backend.Apply({rows}, rowwise::Pack{low, rank_, 1 / static_cast<float>(shape_.count), activated});
  backend.ProjectInto(rows, activated, up_, {gates, false});
  backend.Apply({rows},
                rowwise::GateStreams{streams, norm_, gates, injections, blend.factors, blend.rows});
}

}  // namespace yoke

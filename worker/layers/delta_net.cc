#include "worker/layers/delta_net.h"

#include "kernels/rowwise/row_op.h"

namespace yoke {

DeltaNet::DeltaNet(const ModelSource& source, const DeltaShare& share)
    : LayerBlock(source, share.norm),
      projections_(
          source.loader.LoadMatrices({&share.qkv, &share.gate, &share.beta, &share.alpha})),
      output_(source.loader.LoadMatrix(share.output)),
      prepare_{.rule = {.key_heads = share.key_heads,
                        .value_heads = share.value_heads,
                        .width = source.spec.delta.head_width},
               .convolution = {.weights = source.loader.LoadVector(share.convolution),
                               .taps = source.spec.delta.taps},
               .rates = source.loader.LoadVector(share.rates),
               .biases = source.loader.LoadVector(share.alpha_bias)},
      head_norm_(source.loader.LoadVector(share.head_norm)),
      gates_by_silu_(!source.spec.delta.gates_by_sigmoid),
      inputs_(share.inputs),
      state_offset_bytes_(share.state_offset_bytes) {}

void DeltaNet::Run(const Pass& pass, Workspace working, Rows input, const Sum& out) const {
  Backend& backend = pass.backend;
  const Rows projected = working.Take(RowsOf(projections_));
  const Rows gates = ColumnsOf(projected, inputs_.width);
  backend.Project(pass.batch.rows, Norm(input), projections_, projected);

  rowwise::PrepareDelta prepare = prepare_;
  DeltaRule& rule = prepare.rule;
  rule.heads = working.Take(inputs_.width);
  rule.gates = ColumnsOf(gates, output_.columns);
  rule.state = pass.StateAt(state_offset_bytes_);
  prepare.convolution.input = pass.HistoryOf(inputs_, projected);
  backend.Apply(pass.batch, prepare);
  pass.Remember(prepare.convolution.input);
  backend.Recur(pass.batch, rule);

  const Rows values = ColumnsOf(rule.heads, 2 * rule.key_heads * rule.width);
  const Operand results = backend.NewOperand(output_.columns);
  backend.Apply(pass.batch, rowwise::FinishHeads{.heads = {values, rule.value_heads, rule.width},
                                                 .norm = head_norm_,
                                                 .epsilon = epsilon_,
                                                 .gates = {gates, rule.value_heads, rule.width},
                                                 .gates_by_silu = gates_by_silu_,
                                                 .out = results});
  backend.ProjectInto(pass.batch.rows, results, output_, out);
}

}  // namespace yoke

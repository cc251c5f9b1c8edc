#include "worker/layers/ngram_block.h"

#include "kernels/rowwise/row_op.h"

namespace yoke {

NgramBlock::NgramBlock(const ModelSource& source, const NgramShare& share)
    : projections_(source.loader.LoadMatrices({&share.key, &share.value})),
      add_{.streams = {.count = source.spec.streams.count, .width = source.spec.hidden},
           .key_norm = source.loader.LoadVector(share.key_norm),
           .stream_norm = source.loader.LoadVector(share.query_norm),
           .result_norm = source.loader.LoadVector(share.convolution_norm),
           .epsilon = source.spec.norm_epsilon},
      convolution_{.weights = source.loader.LoadVector(share.convolution),
                   .taps = share.convolution.source.columns,
                   .spacing = static_cast<int>(source.spec.ngrams.multipliers.size())},
      inputs_(share.inputs) {}

void NgramBlock::AddTo(const Pass& pass) const {
  if (!is_held()) return;
  Workspace working = pass.working;
  rowwise::AddLookup add = add_;
  add.streams.rows = pass.residual;
  add.keys_and_value = working.Take(RowsOf(projections_));
  add.normed = working.Take(pass.residual.width);
  pass.backend.Project(pass.batch.rows, {.rows = pass.looked_up, .divides = false}, projections_,
                       add.keys_and_value);
  pass.backend.Apply(pass.batch, add);

  rowwise::Convolution convolution = convolution_;
  convolution.input = pass.HistoryOf(inputs_, add.normed);
  pass.backend.Apply(pass.batch, rowwise::AddConvolution{convolution, pass.residual});
  pass.Remember(convolution.input);
}

}  // namespace yoke

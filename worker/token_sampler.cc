#include "worker/token_sampler.h"

#include <algorithm>

namespace yoke {

void TokenSampler::SampleAll(int rows, bool withholds_tokens) const {
  Sample(rows, model_.activations().residual, rank_.places(), rank_.sampled(), withholds_tokens);
}

void TokenSampler::SampleOutputs(const StepBatch& step, bool withholds_tokens,
                                 Staging& staging) const {
  auto* places = rank_.Activation<RowPlace>(&ActivationsLayout::output_places);
  auto* indices = rank_.Activation<int32_t>(&ActivationsLayout::output_rows);
  staging.Upload<RowPlace>(step.output_places, places);
  staging.Upload<int32_t>(step.output_rows, indices);
  const Rows residual = model_.activations().residual;
  const Rows picked = {rank_.Activation<float>(&ActivationsLayout::picked), residual.width};
  const auto outputs = static_cast<int>(step.output_rows.size());
  const int most_rows = rank_.layout.limits.sampled_rows;
  for (int first = 0; first < outputs; first += most_rows) {
    const int rows = std::min(most_rows, outputs - first);
    if (rank_.layout.limits.vocabulary > 0) {
      rank_.context.backend.GatherRows(rows, indices + first, residual, picked);
    }
    Sample(rows, picked, places + first, rank_.sampled() + first, withholds_tokens);
  }
}

void TokenSampler::Sample(int rows, Rows hidden, const RowPlace* places, SampledToken* out,
                          bool withholds_tokens) const {
  Pass pass = model_.Bind({.rows = rows, .places = places});
  pass.activations.residual = hidden;
  pass.sampled = out;
  const Program& head = rank_.layout.head;
  RunOps(withholds_tokens ? head.OpsOf(0, kSamplingSegment + 1) : head.ops, pass);
}

}  // namespace yoke

#include "worker/token_sampler.h"

#include <algorithm>

#include "common/model/sharding.h"
#include "proto/plan.pb.h"

namespace yoke {

TokenSampler::TokenSampler(LoadedRank& rank, const ModelRunner& model, const v1::Plan& plan,
                           const Flow& flow, bool has_state)
    : rank_(rank),
      model_(model),
      sampler_(flow.sampler()),
      is_head_sharded_(flow.head_owners.size() > 1),
      tokens_(flow.tokens) {
  for (const v1::RankPlan& each : plan.ranks()) {
    vocabulary_shards_.push_back(ToInterval(each.vocabulary()));
  }
  // Such models read tokens in their layers, and halt at them.
  if (has_state && plan.ranks_size() > 1) {
    tokens_ = {.kind = Exchange::Kind::kBroadcast, .from = sampler_};
  }
}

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
    if (!rank_.layout.head.ops.empty()) {
      rank_.context.backend.GatherRows(rows, indices + first, residual, picked);
    }
    Sample(rows, picked, places + first, rank_.sampled() + first, withholds_tokens);
  }
}

void TokenSampler::Sample(int rows, Rows hidden, const RowPlace* places, SampledToken* out,
                          bool withholds_tokens) const {
  const auto& [backend, collectives, rank] = rank_.context;
  Pass pass = model_.Bind({rows});
  pass.activations.residual = hidden;
  RunOps(rank_.layout.head.ops, pass);
  const Rows logits = pass.activations.output;
  if (is_head_sharded_) collectives->GatherColumns(sampler_, rows, logits, vocabulary_shards_);
  if (samples()) backend.Sample(rows, places, logits, pass.tokens, rank_.sequences.sampling(), out);
  if (withholds_tokens) return;
  if (tokens_.involves(rank)) collectives->Run(tokens_, out, rows * kSampledTokenBytes);
  if (samples() || tokens_.involves(rank)) backend.AppendTokens(rows, places, out, pass.tokens);
}

}  // namespace yoke

#include "common/program/cpu_scratch.h"

#include <algorithm>
#include <utility>

#include "common/base/arithmetic.h"

namespace yoke {

cpu::ScratchLayout cpu::LayOutScratch(const OpLimits& limits, int threads) {
  constexpr int64_t kFloat = sizeof(float);
  const int64_t rows = limits.rows;
  const int64_t choices = rows * limits.experts_per_row;
  const int attention_width = std::max(limits.heads * limits.head_dim, limits.operand_width);
  const int normed_width = std::max(limits.hidden, limits.normed_width);
  const int dense_input = std::max({normed_width, attention_width, limits.dense_width});
  const int widest_input = std::max(dense_input, limits.expert_width);

  ScratchLayout layout;
  const auto take = [&layout](int64_t bytes) {
    return std::exchange(layout.total_bytes, layout.total_bytes + RoundUp(bytes, kAlignmentBytes));
  };
  layout.normed = take(rows * normed_width * kFloat);
  layout.routed = take(limits.experts > 0 ? rows * limits.hidden * kFloat : 0);
  layout.attended = take(rows * attention_width * kFloat);
  layout.gated = take(std::max(rows * limits.dense_width, choices * limits.expert_width) * kFloat);
  layout.quantised =
      take(kSpanBytes * std::max(rows * DivideUp(dense_input, kSpanWeights),
                                 choices * DivideUp(limits.expert_width, kSpanWeights)));
  layout.router_logits = take(rows * limits.experts * kFloat);
  layout.choices = take(choices * kEntryBytes);
  layout.sorted_choices = take(choices * kEntryBytes);
  layout.bundles = take(choices * kEntryBytes);
  layout.stretches = take(rows * kEntryBytes);
  layout.partials =
      take(std::min<int64_t>(rows, kMaxSplitRows) * limits.heads * kMaxSplits * kPartialBytes);
  layout.chosen = take(rows * limits.indexer_top_k * int64_t{sizeof(int32_t)});
  layout.ranking_bytes = limits.indexer_keys * int64_t{sizeof(uint64_t)};
  layout.rankings = take(threads * layout.ranking_bytes);
  layout.tile_bytes = kTileOutputs * kFloat * RoundUp(widest_input, kSpanWeights);
  layout.tiles = take(threads * layout.tile_bytes);
  layout.sampler_bytes = RoundUp(int64_t{limits.vocabulary} * kSamplerTokenBytes, kAlignmentBytes);
  layout.sampler_count = std::min(threads, limits.sampled_rows);
  layout.samplers = take(layout.sampler_count * layout.sampler_bytes);
  return layout;
}

int64_t CpuScratchBytes(const OpLimits& limits, int threads) {
  return cpu::LayOutScratch(limits, threads).total_bytes;
}

}  // namespace yoke

// What each op needs of a back end's scratch memory.
#include <algorithm>

#include "common/program/cpu_scratch.h"
#include "common/program/cuda_scratch.h"
#include "common/program/program.h"

namespace yoke {
namespace {

void Raise(int& limit, int value) { limit = std::max(limit, value); }

struct LimitRaiser {
  int context;
  OpLimits& limits;

  void operator()(const op::NormGemm& gemm) const {
    Raise(limits.normed_width, gemm.input.rows.width);
  }

  void operator()(const op::Attention& attention) const {
    Raise(limits.head_dim, attention.head_dim);
    if (attention.IsFused()) return Raise(limits.heads, attention.queries.count);
    Raise(limits.sparse_heads, attention.queries.count);
    Fit(attention.out);
    const op::Indexer& indexer = attention.indexer;
    if (indexer.queries.count == 0) return;
    Raise(limits.indexer_keys, context / indexer.cache.ratio);
    Raise(limits.indexer_top_k, std::max(indexer.top_k, indexer.candidates.count));
  }

  void operator()(const op::GatedDeltaRule& rule) const {
    Raise(limits.recurrent_heads, rule.value_heads);
    // KDA keeps a chunk's keys a second time, and its decays.
    Raise(limits.recurrent_head_dim, (rule.channel_alphas.empty() ? 1 : 2) * rule.head_dim);
    Fit(rule.out);
  }

  void operator()(const op::SwiGlu& swiglu) const { Raise(limits.dense_width, swiglu.out.width); }

  void operator()(const op::Experts& experts) const {
    Raise(limits.expert_width, experts.slot.gate.rows);
  }

  void operator()(const op::GateStreams& gate) const {
    Fit({std::max(gate.gates.width, gate.up.columns)});
  }

  template <typename Light>
  void operator()(const Light& light) const {
    if constexpr (requires { Fit(light.out); }) Fit(light.out);
  }

  void Fit(op::Packed packed) const { Raise(limits.operand_width, packed.count * packed.width); }
};

}  // namespace

bool op::Attention::IsFused() const {
  const bool is_plain = values.count > 0 && values.stride == head_dim && !values.is_normed &&
                        sliding_window.length + window.length == 0 && sinks.empty() &&
                        gates.empty() && indexer.top_k == 0 &&
                        rope.row_pairs + rope.column_pairs == 0;
  return is_plain && rope.rotary_dim == head_dim && std::ranges::count(kHeadDims, head_dim) > 0;
}

void RaiseLimits(const Program& program, int context, OpLimits& limits) {
  for (const Op& op : program.ops) std::visit(LimitRaiser{context, limits}, op);
}

int64_t CpuScratchBytes(const OpLimits& limits, int threads) {
  return cpu::ScratchLayout{limits, threads}.memory.bytes();
}

int64_t CudaScratchBytes(const OpLimits& limits) {
  return CudaScratchLayout{limits}.memory.bytes();
}

int64_t ScratchBytes(const OpLimits& limits, int threads) {
  return threads > 0 ? CpuScratchBytes(limits, threads) : CudaScratchBytes(limits);
}

}  // namespace yoke

#include "common/program/cost.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace yoke {
namespace {

using Kind = KernelCost::Kind;

constexpr double kFloatBytes = 4;
// A decode GEMM takes up to this many matrices in one launch.
constexpr size_t kMatricesPerLaunch = 6;

struct KernelCounter {
  const Workload& load;
  absl::FunctionRef<void(KernelCost)> add;

  void Gemms(std::span<const op::Matrix> matrices, Kind kind, double reads, double rows) const {
    for (size_t first = 0; first < matrices.size(); first += kMatricesPerLaunch) {
      KernelCost cost = {kind};
      for (const op::Matrix& matrix :
           matrices.subspan(first, std::min(kMatricesPerLaunch, matrices.size() - first))) {
        cost.bytes += reads * static_cast<double>(matrix.bytes());
        cost.flops += 2 * rows * matrix.rows * matrix.columns;
      }
      add(cost);
    }
  }
  void Gemms(std::span<const op::Matrix> matrices) const {
    Gemms(matrices, Kind::kGemm, 1, load.rows);
  }

  // Reads and writes `width` floats in each row.
  void Rowwise(int width) const { add({Kind::kRowwise, 2 * kFloatBytes * load.rows * width}); }

  double VectorBytes(int width) const {
    return static_cast<double>(KvBytes(load.kv_type, kPageTokens, width)) / kPageTokens;
  }

  void operator()(const op::Embed& /*embed*/) const { add({Kind::kEmbedding}); }
  void operator()(const op::InsertImages& /*insert*/) const {}
  void operator()(const op::Collective& /*collective*/) const {}
  void operator()(const op::GatherLogits& /*gather*/) const {}
  void operator()(const op::AppendTokens& /*append*/) const {}
  // The cost of offloading, which depends on the machine, includes these two.
  void operator()(const op::ForecastRouting& /*forecast*/) const {}
  void operator()(const op::AwaitExperts& /*await*/) const {}
  void operator()(const op::AwaitNgrams& /*await*/) const {}

  void operator()(const op::NormGemm& gemm) const {
    Gemms(gemm.matrices);
    if (!gemm.bias.empty()) Rowwise(gemm.out.width);
  }

  void operator()(const op::Gemm& gemm) const {
    Gemms({&gemm.matrix, 1});
    if (!gemm.bias.empty()) Rowwise(gemm.matrix.rows);
  }

  void operator()(const op::BatchedGemm& gemm) const {
    op::Matrix all = gemm.matrices.front();
    all.rows *= gemm.input.count;
    Gemms({&all, 1});
  }

  void operator()(const op::SwiGlu& swiglu) const {
    Gemms(std::array{swiglu.gate, swiglu.up});
    if (!swiglu.output_gate.empty()) Rowwise(swiglu.out.width);
  }

  void operator()(const op::Route& route) const {
    Gemms({&route.logits, 1});
    if (!route.logit_bias.empty()) Rowwise(route.logits.rows);
    if (route.rule.score != RouterScore::kSoftmax) Rowwise(route.logits.rows);
  }

  void operator()(const op::Experts& experts) const {
    const auto [pairs, distinct] = DemandOn(experts, load);
    Gemms(std::array{experts.slot.gate, experts.slot.up}, Kind::kGroupedGemm, distinct, pairs);
    Gemms({&experts.slot.down, 1}, Kind::kGroupedGemm, distinct, pairs);
  }

  void operator()(const op::Attention& attention) const {
    const double tokens = load.position + load.rows / 2;
    const op::Indexer& indexer = attention.indexer;
    double keys = attention.cache.empty() ? 0 : tokens / attention.cache.ratio;
    if (indexer.top_k > 0) {
      const double blocks = tokens / indexer.cache.ratio;
      const int width = indexer.cache.width;
      const int choices = indexer.candidates.are_chosen_here ? 2
                          : indexer.queries.count > 0        ? 1
                                                             : 0;
      for (int i = 0; i < choices; ++i) {
        add({Kind::kAttention, blocks * VectorBytes(width),
             2 * load.rows * blocks * width * indexer.queries.count});
        add({Kind::kAttention});  // The top-k.
        if (!indexer.kept.empty()) Rowwise(indexer.top_k);
      }
      keys *= std::min(indexer.top_k / blocks, 1.0);
    }
    const int sliding_window = attention.sliding_window.length;
    if (sliding_window > 0) keys = std::min<double>(tokens, sliding_window);
    keys += attention.window.length;
    // Rows share the reading of keys only if they all attend to the same ones.
    const double reads =
        indexer.top_k + sliding_window + attention.window.length > 0 ? load.rows : 1;
    const int width = attention.queries.count * attention.head_dim;
    const int tables = std::max(attention.keys.count + attention.values.count, 1);
    add({Kind::kAttention, reads * keys * tables * VectorBytes(attention.head_dim),
         4 * load.rows * keys * width});
    if (attention.IsFused()) return;
    Rowwise(width);  // Norms and RoPE.
    Rowwise(width);  // The output's gate.
    if (attention.window.length > 0) Rowwise(attention.head_dim);
    if (sliding_window > 0) Rowwise(attention.sliding_window.width);
  }

  void operator()(const op::GatedDeltaRule& rule) const {
    const double state = 1.0 * rule.value_heads * rule.head_dim * rule.head_dim;
    add({Kind::kAttention, 2 * kFloatBytes * state, 8 * load.rows * state});
    if (load.rows <= kMaxVerifyRows) return;  // That kernel does the rest too.
    Rowwise(rule.convolved.width);
    Rowwise(0);  // Saves the convolution's last inputs.
    Rowwise(rule.out.width);
  }

  void operator()(const op::GateStreams& gate) const {
    Gemms(std::array{gate.down, gate.inject});
    Gemms({&gate.up, 1});
    if (load.rows > kMaxVerifyRows) Rowwise(3 * gate.gates.width);
  }

  void operator()(const op::AddNgrams& ngrams) const {
    Rowwise(2 * ngrams.streams.rows.width);
    if (ngrams.convolution.taps == 0) return;
    Rowwise(2 * ngrams.streams.rows.width);  // The convolution.
    Rowwise(0);
  }

  void operator()(const op::Sample& sample) const {
    add({Kind::kSampling, kFloatBytes * load.rows * sample.logits.width});
  }

  void operator()(const op::SaveHistory& /*save*/) const { Rowwise(0); }

  template <typename Light>
  void operator()(const Light& light) const {
    if constexpr (requires { light.streams.count; }) {
      Rowwise(light.streams.rows.width);
    } else if constexpr (requires { light.out; }) {
      Rowwise(light.out.width);
    } else {
      Rowwise(light.qkv.width);
    }
  }
};

}  // namespace

void ForEachKernel(const Op& op, const Workload& workload,
                   absl::FunctionRef<void(KernelCost)> visit) {
  std::visit(KernelCounter{workload, visit}, op);
}

ExpertDemand DemandOn(const op::Experts& experts, const Workload& workload) {
  const double count = experts.count;
  const double part = count / experts.total;
  const double all_pairs = workload.rows * experts.top_k;
  const double deviation = std::sqrt(all_pairs * part * (1 - part));
  const double pairs = std::min(all_pairs * part + workload.routing_excess * deviation, all_pairs);
  // One row's experts all differ, while several rows may choose the same.
  return {pairs, workload.rows == 1 ? std::min(pairs, count) : count * -std::expm1(-pairs / count)};
}

}  // namespace yoke

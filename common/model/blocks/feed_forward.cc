#include "common/model/blocks/feed_forward.h"

#include <tuple>

namespace yoke {
namespace {

// `suffix` tells the shared expert from a dense block.
FfnWeights ReadSwiGlu(const LayerReader& layer, const std::string& suffix, int width) {
  const int hidden = layer.model.hidden;
  const auto [gate, up] = layer.Matrices(
      "ffn_gate_up" + suffix, {{"ffn_gate" + suffix, width}, {"ffn_up" + suffix, width}}, hidden);
  return {gate, up, layer.Matrix("ffn_down" + suffix, hidden, width)};
}

// As older Hugging Face checkpoints have them.
std::vector<FfnWeights> ReadSeparateExperts(const LayerReader& layer, int count, int width) {
  const int hidden = layer.model.hidden;
  const auto types = [](const FfnWeights& expert) {
    return std::tuple(expert.gate.type, expert.up.type, expert.down.type);
  };
  std::vector<FfnWeights> experts(count);
  for (int i = 0; i < count; ++i) {
    const LayerReader expert = layer.Under(layer(absl::StrFormat("mlp.experts.%d.", i)));
    experts[i] = {expert.Matrix("gate_proj.weight", width, hidden),
                  expert.Matrix("up_proj.weight", width, hidden),
                  expert.Matrix("down_proj.weight", hidden, width)};
    layer.file.RequireOfTensors(types(experts[i]) == types(experts[0]),
                                "the tensors %s* differ in type from the layer's first expert",
                                expert.prefix);
  }
  return experts;
}

std::vector<FfnWeights> ReadExperts(const LayerReader& layer, int count, int width) {
  constexpr const char* kFused = "ffn_gate_up_exps.weight";
  if (!layer.file.gguf() && layer.Has("mlp.experts.0.gate_proj.weight")) {
    return ReadSeparateExperts(layer, count, width);
  }
  const int hidden = layer.model.hidden;
  const bool is_fused = layer.Has(kFused) || !layer.file.gguf();
  const int stride = is_fused ? 2 * width : width;
  const auto stack = [&](const char* name) {
    return layer.file.Read(layer(is_fused ? kFused : name), {count, stride, hidden});
  };
  const TensorView gates = stack("ffn_gate_exps.weight");
  const TensorView ups = stack("ffn_up_exps.weight");
  const TensorView downs = layer.file.Read(layer("ffn_down_exps.weight"), {count, hidden, width});
  std::vector<FfnWeights> experts(count);
  for (int i = 0; i < count; ++i) {
    const Interval rows = Interval{i, i + 1} * stride;
    experts[i] = {gates.CutRows({rows.begin, rows.begin + width}),
                  ups.CutRows({rows.end - width, rows.end}),
                  downs.CutRows(Interval{i, i + 1} * hidden)};
  }
  return experts;
}

// Cores that compute offloaded experts read their biases and scales where they lie in the file.
TensorView ReadInPlace(const LayerReader& layer, const char* name,
                       const std::vector<int64_t>& shape) {
  const TensorView table = layer.file.Read(layer(name), shape);
  layer.file.RequireOfTensors(table.type == WeightType::kF32 &&
                                  reinterpret_cast<uintptr_t>(table.data) % alignof(float) == 0,
                              "tensor %s must be F32, at a multiple of 4 bytes",
                              Quoted(layer(name)));
  return table;
}

// Gemma 4's scale of each expert's output is stored as that of `down`.
FfnWeights ReadExpertScales(const LayerReader& layer, int count) {
  const auto read = [&](const char* name) {
    return layer.Has(name) ? ReadInPlace(layer, name, {count}) : TensorView();
  };
  const bool is_fused = layer.Has("ffn_gate_up_exps.weight");
  return {read(is_fused ? "ffn_gate_up_exps.scale" : "ffn_gate_exps.scale"),
          read(is_fused ? "ffn_gate_up_exps.scale" : "ffn_up_exps.scale"),
          read("ffn_down_exps.scale")};
}

// llama.cpp loads files that lack the setting, so there the matrix `down` gives the width.
int ReadWidth(const LayerReader& layer, const char* key, const char* down) {
  const std::span<const int64_t> shape = layer.file.ShapeOf(layer(down));
  const bool is_implied = layer.file.gguf() && !layer.file.Has(key) && !shape.empty() &&
                          shape.back() <= kMaxWidth && shape.back() % kGroupWeights == 0;
  return is_implied ? static_cast<int>(shape.back()) : layer.file.Width(key, layer.index);
}

RouterRule ReadRule(const LayerReader& layer, const MoeOptions& options, int experts) {
  constexpr const char* kUsedKey = "expert_used_count";
  ModelReader& file = layer.file;
  RouterRule rule = {
      file.Within(kUsedKey, 1, std::min(experts, kMaxExpertsPerRow), {}, layer.index),
      options.score};
  const int earlier = layer.model.experts_per_row;
  file.Require(earlier == 0 || earlier == rule.top_k,
               "%s holds both %d and %d, but Yoke needs one value for all layers with experts",
               file.Key(kUsedKey), earlier, rule.top_k);
  file.RefuseOtherThan("expert_gating_func", static_cast<int>(options.score));
  file.RefuseOtherThan("expert_weights_scale", options.routed_scale);
  file.Require(file.Flag("expert_weights_norm", true), "%s is false, which is not supported",
               file.Key("expert_weights_norm"));
  if (!options.is_group_limited) return rule;
  rule.groups = std::max(file.Within("expert_group_count", 0, kMaxExpertGroups, 1), 1);
  if (rule.groups == 1) return rule;
  rule.top_groups = file.Count("expert_group_used_count", rule.groups);
  const int size = experts / rule.groups;
  file.Require(experts % rule.groups == 0 && size >= 2 && rule.top_groups * size >= rule.top_k,
               "%s is %d, but %d such groups of the %d experts cannot supply a token's %d",
               file.Key("expert_group_count"), rule.groups, rule.top_groups, experts, rule.top_k);
  return rule;
}

int ReadSharedWidth(const LayerReader& layer, SharedExpert kind, int expert_width) {
  ModelReader& file = layer.file;
  constexpr const char* kCountKey = "expert_shared_count";
  constexpr const char* kWidthKey = "expert_shared_feed_forward_length";
  if (kind == SharedExpert::kNone) return 0;
  if (kind == SharedExpert::kGated) {
    file.Within(kCountKey, 0, 1, 1);
    return ReadWidth(layer, kWidthKey, "ffn_down_shexp.weight");
  }
  const int width = file.Within(kCountKey, 0, kMaxExpertsPerRow) * expert_width;
  if (width > 0) file.Within(kWidthKey, expert_width, width, width);  // Of one, or of all.
  return width;
}

}  // namespace

FeedForward DenseFfn(const LayerReader& layer, const SwiGluForm& activation) {
  const int width = layer.file.Width("feed_forward_length", layer.index);
  return {.dense = ReadSwiGlu(layer, ".weight", width), .dense_activation = activation};
}

FeedForward Moe(const LayerReader& layer, const MoeOptions& options) {
  ModelReader& file = layer.file;
  const int count = file.Count("expert_count", kMaxExperts);
  const int width = ReadWidth(layer, options.width_key, "ffn_down_exps.weight");
  FeedForward ffn = {.activation = options.activation,
                     .router = layer.Matrix("ffn_gate_inp.weight", count, layer.model.hidden),
                     .rule = ReadRule(layer, options, count),
                     .routed_scale = static_cast<float>(options.routed_scale)};
  ffn.experts = ReadExperts(layer, count, width);
  if (options.has_biases) {
    ffn.router_bias = layer.Vector("ffn_gate_inp.bias", count);
    ffn.expert_biases = {ReadInPlace(layer, "ffn_gate_exps.bias", {count, width}),
                         ReadInPlace(layer, "ffn_up_exps.bias", {count, width}),
                         ReadInPlace(layer, "ffn_down_exps.bias", {count, layer.model.hidden})};
  }
  ffn.expert_scales = ReadExpertScales(layer, count);
  if (const int shared = ReadSharedWidth(layer, options.shared, width); shared > 0) {
    ffn.dense = ReadSwiGlu(layer, "_shexp.weight", shared);
  }
  if (options.shared == SharedExpert::kGated) {
    ffn.dense_gate = layer.Vectors("ffn_gate_inp_shexp.weight", 1);
  }
  if (options.choice == ExpertChoice::kByBiasedScore) {
    ffn.selection_bias = layer.Vector("exp_probs_b.bias", count);
  } else if (options.choice == ExpertChoice::kByToken) {
    ffn.hash_table = file.Indices(layer("ffn_gate_tid2eid.weight"), layer.model.vocabulary,
                                  ffn.rule.top_k, count);
  }
  return ffn;
}

FeedForward DeepSeekMoe(const LayerReader& layer) {
  ModelReader& file = layer.file;
  const bool is_dense = layer.index < file.Within("leading_dense_block_count", 0, kMaxWidth, 0);
  const MoeOptions moe = {.score = RouterScore::kSigmoid,
                          .choice = ExpertChoice::kByBiasedScore,
                          .is_group_limited = true,
                          .routed_scale = file.Positive("expert_weights_scale", 1),
                          .shared = SharedExpert::kPlain};
  return is_dense ? DenseFfn(layer) : Moe(layer, moe);
}

FeedForward Clamped(const LayerReader& layer, FeedForward ffn) {
  const auto read = [&](const char* key, double fallback) {
    return layer.file.Has(key) ? layer.Listed<double>(key) : fallback;
  };
  const double routed = read("swiglu_clamp_exp", 0);
  const double shared = read("swiglu_clamp_shexp", routed);
  if (routed > 0) ffn.activation.limit = static_cast<float>(routed);  // 0 means no limit.
  if (shared > 0) ffn.dense_activation.limit = static_cast<float>(shared);
  return ffn;
}

// The shared expert comes last, while the host computes the experts that the cache has missed.
void EmitFeedForward(ProgramBuilder& builder, const FeedForward& ffn, const FfnShard& shard,
                     const op::Normed& input, const op::Sum& out) {
  op::Normed normed = input;
  if (!ffn.experts.empty() && ffn.dense_width() > 0 && input.rows == out.rows) {
    // The routed experts would overwrite the shared expert's input.
    normed = {.rows = builder.Rows(input.rows.width), .divides = false};
    builder.Emit(op::RmsNorm{input, normed.rows});
  }
  const Interval computed = shard.is_shared_path ? shard.shared_path_experts : shard.experts;
  const Interval columns =
      shard.shared_path_experts.empty() ? shard.expert_columns : Interval{0, ffn.expert_width()};
  const bool routes = !computed.empty() && !columns.empty();
  const bool is_apart = !ffn.experts_norm.empty();
  const op::Sum routed = {is_apart ? out.rows.Next() : out.rows, out.keep,
                          out.scale * ffn.routed_scale};
  if (is_apart && !routes) builder.Emit(op::Clear{routed.rows});
  if (is_apart && shard.dense_columns.empty()) builder.Emit(op::Clear{out.rows});
  if (routes) {
    const auto router_norm = [&](const FeedForward& block) {
      return builder.Vector(block.router_norm, block.router_norm_scale);
    };
    const auto route = [&](const FeedForward& block, const op::Normed& rows) {
      return op::Route{rows,
                       builder.Matrix(block.router),
                       builder.Vector(block.router_bias),
                       block.rule,
                       builder.Vector(block.selection_bias),
                       builder.Integers(block.hash_table),
                       router_norm(block)};
    };
    if (const Layer* later = shard.forecast) {
      op::Normed guess = input;
      guess.weights = is_apart ? router_norm(later->ffn) : builder.Vector(later->ffn_residual.norm);
      builder.Emit(op::ForecastRouting{route(later->ffn, guess)});
    }
    op::Normed tokens = normed;
    if (is_apart) tokens.weights = builder.Vector(ffn.experts_norm);
    builder.Emit(route(ffn, tokens));
    // Of the ranks that divide an expert by columns, one adds the bias of its output.
    const FfnWeights biases = {ffn.expert_biases.gate.CutColumns(columns),
                               ffn.expert_biases.up.CutColumns(columns),
                               columns.begin == 0 ? ffn.expert_biases.down : TensorView()};
    const ExpertShard& placed =
        builder.Experts({ffn.experts, shard.experts, shard.shared_path_experts, columns, biases,
                         ffn.expert_scales, ffn.activation},
                        shard.is_offloaded);
    const auto tables = [&](const FfnWeights& views) {
      return op::ExpertTables{builder.Vector(views.gate), builder.Vector(views.up),
                              builder.Vector(views.down)};
    };
    builder.Emit(op::Experts{.layer = builder.layer(),
                             .input = tokens,
                             .slot = placed.slot,
                             .biases = tables(biases),
                             .scales = tables(ffn.expert_scales),
                             .activation = ffn.activation,
                             .count = computed.size(),
                             .total = ffn.expert_count(),
                             .top_k = ffn.rule.top_k,
                             .table = placed.table,
                             .out = routed});
  }
  if (!shard.dense_columns.empty()) {
    const FfnWeights part = ffn.dense.Cut(shard.dense_columns);
    const op::Packed inner = {part.gate.rows};
    builder.Emit(op::SwiGlu{normed, builder.Matrix(part.gate), builder.Matrix(part.up),
                            ffn.dense_activation, builder.Vector(ffn.dense_gate), inner});
    builder.Emit(op::Gemm{inner,
                          builder.Matrix(part.down),
                          {out.rows, out.keep || (routes && !is_apart), out.scale}});
  }
  if (routes && shard.is_offloaded) builder.Emit(op::AwaitExperts{routed});
}

}  // namespace yoke

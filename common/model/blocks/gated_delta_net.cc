#include "common/model/blocks/gated_delta_net.h"

#include "common/model/blocks/attention.h"

namespace yoke {
namespace {

// Where a tensor has the m-th of `count` units that belong to key head k: at
// first + k * key_stride + m * stride.
struct HeadOrder {
  int first, key_stride, stride, count;
};

// The units of `keys` in each order, by m and then by k as the kernels take them.
std::vector<Interval> RangesOf(Interval keys, int unit, std::initializer_list<HeadOrder> orders) {
  std::vector<Interval> ranges;
  for (const auto [first, key_stride, stride, count] : orders) {
    for (int i = 0; i < count * keys.size(); ++i) {
      const int index =
          first + (keys.begin + i % keys.size()) * key_stride + i / keys.size() * stride;
      ranges.push_back(Interval{index, index + 1} * unit);
    }
  }
  return ranges;
}

// KDA's three convolutions, whose tensors have one or two further dimensions of 1.
std::array<TensorView, 3> ReadConvolutions(const LayerReader& layer, int channels, int taps) {
  const auto read = [&](const char* part) {
    const std::string name = layer(absl::StrFormat("ssm_conv1d_%s.weight", part));
    return layer.file.ShapeOf(name).size() == 4 ? layer.file.Read(name, {1, channels, 1, taps})
                                                : layer.file.Read(name, {channels, 1, taps});
  };
  const std::array all = {read("q"), read("k"), read("v")};
  layer.file.RequireOfTensors(all[0].type == all[1].type && all[0].type == all[2].type,
                              "the tensors %s differ in type", layer("ssm_conv1d_?.weight"));
  return all;
}

}  // namespace

Mixer GatedDeltaNet(const LayerReader& layer, OutputGate gate) {
  ModelReader& file = layer.file;
  const int all_keys = file.Count("ssm.group_count", kMaxHeads);
  const int all_values = file.Count("ssm.time_step_rank", kMaxHeads);
  const int dim = file.HeadWidth("ssm.state_size", kHeadDims);
  const int taps = file.Count("ssm.conv_kernel", kMaxTaps);
  file.Require(all_values % all_keys == 0, "%s is %d, which %s of %d does not divide",
               file.Key("ssm.time_step_rank"), all_values, file.Key("ssm.group_count"), all_keys);
  const int inner = all_values * dim;
  file.Within("ssm.inner_size", inner, inner, inner);
  const int hidden = layer.model.hidden;
  const int all_channels = 2 * all_keys * dim + inner;
  const TensorView output = layer.Matrix("ssm_out.weight", hidden, inner);
  const TensorView convolution = layer.Matrix("ssm_conv1d.weight", all_channels, taps);
  const TensorView decay_rates = layer.Vector("ssm_a", all_values);
  const TensorView alpha_bias = layer.Vector(layer.Has("ssm_dt") ? "ssm_dt" : "ssm_dt.bias",
                                             all_values);  // Ollama's, or not.
  const TensorView norm = layer.Vector("ssm_norm.weight", dim);
  // Qwen3-Next has a key head's betas and alphas together, and in old files all of its other rows.
  // Its value heads are grouped by key head, which the converters of later models undo.
  const bool has_ba = layer.Has("ssm_ba.weight");
  const bool has_in = layer.Has("ssm_in.weight");
  const bool is_grouped = !file.Flag("ssm.v_head_reordered", !has_ba);
  const auto twice = [&](const char* name, int rows) {
    return std::array{layer.Matrix(name, rows, hidden), layer.Matrix(name, rows, hidden)};
  };
  const auto [qkv, gates] =
      has_in ? twice("ssm_in.weight", all_channels + inner)
             : layer.Matrices("attn_qkv_gate.weight",
                              {{"attn_qkv.weight", all_channels}, {"attn_gate.weight", inner}},
                              hidden);
  const auto [beta, alpha] =
      has_ba ? twice("ssm_ba.weight", 2 * all_values)
             : layer.Matrices("ssm_beta_alpha.weight",
                              {{"ssm_beta.weight", all_values}, {"ssm_alpha.weight", all_values}},
                              hidden);

  // The rank gathers the rows of its heads as it loads.
  const auto emit = [=, epsilon = layer.model.norm_epsilon](ProgramBuilder& builder, Interval keys,
                                                            const op::Normed& input,
                                                            const op::Sum& out) {
    const int group = all_values / all_keys;
    const auto values_from = [&](int first) {
      return is_grouped ? HeadOrder{first, group, 1, group} : HeadOrder{first, 1, all_keys, group};
    };
    const auto heads = RangesOf(keys, 1, {values_from(0)});
    const auto values = RangesOf(keys, dim, {values_from(0)});
    const auto channels = RangesOf(keys, dim, {{0, 1, all_keys, 2}, values_from(2 * all_keys)});
    const int in_stride = 2 + 2 * group;
    using enum Axis;
    const auto gather = WeightSource::Gather;
    const int value_heads = keys.size() * group;
    const int inputs = (2 * keys.size() + value_heads) * dim;
    const op::Packed results = {value_heads * dim};
    const op::Rows projected = builder.Project(
        input,
        {gather(kRows, qkv,
                has_in ? RangesOf(keys, dim, {{0, in_stride, 1, 2 + group}}) : channels),
         gather(kRows, gates,
                has_in ? RangesOf(keys, dim, {{2 + group, in_stride, 1, group}}) : values),
         gather(kRows, beta, has_ba ? RangesOf(keys, 1, {{0, 2 * group, 1, group}}) : heads),
         gather(kRows, alpha, has_ba ? RangesOf(keys, 1, {{group, 2 * group, 1, group}}) : heads)});
    builder.Emit(op::GatedDeltaRule{
        .key_heads = keys.size(),
        .value_heads = value_heads,
        .head_dim = dim,
        .convolution = {builder.History("convolution", projected, inputs, taps),
                        builder.Vector(gather(kRows, convolution, channels)), taps},
        .convolved = builder.Rows(inputs),
        .beta_alpha = projected.From(inputs + results.width),
        .decay_rates = builder.Vector(gather(kColumns, decay_rates, heads)),
        .alpha_bias = builder.Vector(gather(kColumns, alpha_bias, heads)),
        .state = builder.State("recurrence", int64_t{results.width} * dim),
        .norm = builder.Vector(norm),
        .epsilon = epsilon,
        .gates = projected.From(inputs),
        .gates_by_silu = gate == OutputGate::kSilu,
        .out = results,
        .groups_output = is_grouped});
    builder.NoteShard("convolution", {channels, taps});
    builder.NoteShard("recurrence", {heads});
    if (out.rows.empty()) return;
    // Columns move only in whole quantisation blocks, so grouped heads stay in the file's order.
    const WeightSource own =
        is_grouped ? output.CutColumns(keys * (group * dim)) : gather(kColumns, output, values);
    builder.Emit(op::Gemm{results, builder.Matrix(own), out});
  };
  const int cut = UnitsPerCut(output, is_grouped ? inner / all_keys : dim);
  return {"delta net", all_keys, all_keys % cut == 0 ? cut : all_keys, 1, emit};
}

Mixer KimiDeltaAttention(const LayerReader& layer) {
  constexpr const char* kBoundKey = "kda.gate_lower_bound";
  ModelReader& file = layer.file;
  const int all_heads = file.Count("attention.head_count", kMaxHeads);
  const int dim = file.HeadWidth("kda.head_dim", kHeadDims);
  const int taps = file.Count("ssm.conv_kernel", kMaxTaps);
  const auto limit = static_cast<float>(-file.Number(kBoundKey, -HUGE_VAL));
  file.Require(limit >= 0, "%s is %g, but a decay cannot be positive", file.Key(kBoundKey), -limit);
  const int hidden = layer.model.hidden;
  const int inner = all_heads * dim;
  const auto qkv = layer.Matrices(
      "attn_qkv.weight",
      {{"attn_q.weight", inner}, {"attn_k.weight", inner}, {"attn_v.weight", inner}}, hidden);
  const auto convolutions = ReadConvolutions(layer, inner, taps);
  const TensorView alpha_down = layer.Matrix("ssm_f_a.weight", dim, hidden);
  const TensorView alpha_up = layer.Matrix("ssm_f_b.weight", inner, dim);
  const TensorView gate_down = layer.Matrix("ssm_g_a.weight", dim, hidden);
  const TensorView gate_up = layer.Matrix("ssm_g_b.weight", inner, dim);
  const TensorView beta = layer.Matrix("ssm_beta.weight", all_heads, hidden);
  const TensorView decay_rates = layer.Vector("ssm_a", all_heads);
  const TensorView alpha_bias = layer.Vector("ssm_dt.bias", inner);
  const TensorView norm = layer.Vector("ssm_norm.weight", dim);
  const TensorView output = layer.Matrix("attn_output.weight", hidden, inner);

  const auto emit = [=, epsilon = layer.model.norm_epsilon](ProgramBuilder& builder, Interval heads,
                                                            const op::Normed& input,
                                                            const op::Sum& out) {
    const Interval own = heads * dim;
    const int inputs = 3 * own.size();
    const op::Rows projected =
        builder.Project(input, {qkv[0].CutRows(own), qkv[1].CutRows(own), qkv[2].CutRows(own),
                                alpha_down, gate_down, beta.CutRows(heads)});
    const op::Packed low = {dim, 2};
    const op::Rows alphas_and_gates = builder.Rows(2 * own.size());
    builder.Emit(op::Pack{projected.From(inputs), 2 * dim, 0, low});
    builder.Emit(op::BatchedGemm{
        low,
        {builder.Matrix(alpha_up.CutRows(own)), builder.Matrix(gate_up.CutRows(own))},
        alphas_and_gates});
    const WeightSource filters = WeightSource::Join(
        Axis::kRows,
        {convolutions[0].CutRows(own), convolutions[1].CutRows(own), convolutions[2].CutRows(own)});
    const op::Packed results = {own.size()};
    builder.Emit(
        op::GatedDeltaRule{.key_heads = heads.size(),
                           .value_heads = heads.size(),
                           .head_dim = dim,
                           .convolution = {builder.History("convolution", projected, inputs, taps),
                                           builder.Vector(filters), taps},
                           .convolved = builder.Rows(inputs),
                           .beta_alpha = projected.From(inputs + 2 * dim),
                           .decay_rates = builder.Vector(decay_rates.CutColumns(heads)),
                           .alpha_bias = builder.Vector(alpha_bias.CutColumns(own)),
                           .state = builder.State("recurrence", int64_t{own.size()} * dim),
                           .norm = builder.Vector(norm),
                           .epsilon = epsilon,
                           .gates = alphas_and_gates.From(own.size()),
                           .out = results,
                           .channel_alphas = alphas_and_gates,
                           .decay_limit = limit});
    builder.NoteShard("convolution", {{heads}, 3 * taps});
    builder.NoteShard("recurrence", {{heads}});
    builder.Emit(op::Gemm{results, builder.Matrix(output.CutColumns(own)), out});
  };
  return {"delta net", all_heads, UnitsPerCut(output, dim), 1, emit};
}

bool IsRecurrent(const LayerReader& layer) {
  constexpr const char* kListKey = "attention.recurrent_layers";
  constexpr const char* kIntervalKey = "full_attention_interval";
  ModelReader& file = layer.file;
  const int interval = file.Count(kIntervalKey, kMaxWidth, 4);
  std::vector<int64_t> recurrent(layer.model.layers.size());
  for (size_t i = 0; i < recurrent.size(); ++i) recurrent[i] = (i + 1) % interval != 0 ? 1 : 0;
  if (file.Has(kListKey)) recurrent = file.List<int64_t>(kListKey, recurrent.size());
  file.Require(std::ranges::count(recurrent, 0) > 0,
               "%s leaves the model no attention layer, which is not supported",
               file.Key(file.Has(kListKey) ? kListKey : kIntervalKey));
  return !layer.is_draft && recurrent[layer.index] != 0;
}

}  // namespace yoke

#include "common/model/blocks/gated_delta_net.h"

#include "common/model/blocks/attention.h"

namespace yoke {

// Value head j reads key head j % key_heads.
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
  const TensorView alpha_bias = layer.Vector("ssm_dt.bias", all_values);
  const TensorView norm = layer.Vector("ssm_norm.weight", dim);
  const auto [qkv, gates] =
      layer.Matrices("attn_qkv_gate.weight",
                     {{"attn_qkv.weight", all_channels}, {"attn_gate.weight", inner}}, hidden);
  const auto [beta, alpha] =
      layer.Matrices("ssm_beta_alpha.weight",
                     {{"ssm_beta.weight", all_values}, {"ssm_alpha.weight", all_values}}, hidden);

  // The value heads of a range of key heads lie apart, so the rank gathers them as it loads.
  const auto emit = [=, epsilon = layer.model.norm_epsilon](ProgramBuilder& builder, Interval keys,
                                                            const op::Normed& input,
                                                            const op::Sum& out) {
    std::vector<Interval> heads;
    std::vector<Interval> values;
    std::vector<Interval> channels = {keys * dim, (keys + all_keys) * dim};
    for (int first = 0; first < all_values; first += all_keys) {
      values.push_back(heads.emplace_back(keys + first) * dim);
      channels.push_back(values.back() + 2 * all_keys * dim);
    }
    using enum Axis;
    const auto gather = WeightSource::Gather;
    const int value_heads = keys.size() * all_values / all_keys;
    const int inputs = (2 * keys.size() + value_heads) * dim;
    const op::Packed results = {value_heads * dim};
    const op::Rows projected =
        builder.Project(input, {gather(kRows, qkv, channels), gather(kRows, gates, values),
                                gather(kRows, beta, heads), gather(kRows, alpha, heads)});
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
        .out = results});
    builder.NoteShard("convolution", {channels, taps});
    builder.NoteShard("recurrence", {heads});
    if (out.rows.empty()) return;
    builder.Emit(op::Gemm{results, builder.Matrix(gather(kColumns, output, values)), out});
  };
  const int cut = UnitsPerCut(output, dim);
  return {"delta net", all_keys, all_keys % cut == 0 ? cut : all_keys, 1, emit};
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

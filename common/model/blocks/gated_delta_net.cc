#include "common/model/blocks/gated_delta_net.h"

#include "common/model/blocks/attention.h"
#include "common/program/builder.h"

namespace yoke {
namespace {

// Value head j reads key head j % key_heads.
class DeltaNet final : public Mixer {
 public:
  DeltaNet(const LayerReader& layer, OutputGate gate)
      : key_heads_(layer.file.Count("ssm.group_count", kMaxHeads)),
        value_heads_(layer.file.Count("ssm.time_step_rank", kMaxHeads)),
        head_dim_(layer.file.HeadWidth("ssm.state_size", kHeadDims)),
        epsilon_(layer.model.norm_epsilon),
        gate_(gate) {
    ModelReader& file = layer.file;
    const int taps = file.Count("ssm.conv_kernel", kMaxTaps);
    file.Require(value_heads_ % key_heads_ == 0, "%s is %d, which %s of %d does not divide",
                 file.Key("ssm.time_step_rank"), value_heads_, file.Key("ssm.group_count"),
                 key_heads_);
    const int values = value_heads_ * head_dim_;
    const int stated = file.Count("ssm.inner_size", kMaxWidth, values);
    file.Require(stated == values, "%s is %d, but the value heads are %d wide together",
                 file.Key("ssm.inner_size"), stated, values);
    const int hidden = layer.model.hidden;
    const int channels = 2 * key_heads_ * head_dim_ + values;
    output_ = layer.Matrix("ssm_out.weight", hidden, values);
    convolution_ = layer.Matrix("ssm_conv1d.weight", channels, taps);
    decay_rates_ = layer.Vector("ssm_a", value_heads_);
    alpha_bias_ = layer.Vector("ssm_dt.bias", value_heads_);
    norm_ = layer.Vector("ssm_norm.weight", head_dim_);
    qkv_gate_ =
        layer.Matrices("attn_qkv_gate.weight",
                       {{"attn_qkv.weight", channels}, {"attn_gate.weight", values}}, hidden);
    beta_alpha_ = layer.Matrices(
        "ssm_beta_alpha.weight",
        {{"ssm_beta.weight", value_heads_}, {"ssm_alpha.weight", value_heads_}}, hidden);
  }

  HeadSharding sharding() const override {
    const int cut = UnitsPerCut(output_, head_dim_);
    return {"delta net", key_heads_, key_heads_ % cut == 0 ? cut : key_heads_};
  }

  // The value heads of a range of key heads lie apart, so the rank gathers them as it loads.
  void Emit(ProgramBuilder& builder, Interval key_heads, const op::Normed& input,
            const op::Sum& out) const override {
    std::vector<Interval> heads;
    std::vector<Interval> values;
    std::vector<Interval> channels = {key_heads * head_dim_, (key_heads + key_heads_) * head_dim_};
    for (int first = 0; first < value_heads_; first += key_heads_) {
      values.push_back(heads.emplace_back(key_heads + first) * head_dim_);
      channels.push_back(values.back() + 2 * key_heads_ * head_dim_);
    }
    const int value_heads = key_heads.size() * value_heads_ / key_heads_;
    const int inputs = (2 * key_heads.size() + value_heads) * head_dim_;
    const op::Packed results = {value_heads * head_dim_};
    const op::Rows projected = builder.Project(
        input,
        {WeightSource::Rows(qkv_gate_[0], channels), WeightSource::Rows(qkv_gate_[1], values),
         WeightSource::Rows(beta_alpha_[0], heads), WeightSource::Rows(beta_alpha_[1], heads)});
    builder.Emit(op::GatedDeltaRule{
        .key_heads = key_heads.size(),
        .value_heads = value_heads,
        .head_dim = head_dim_,
        .convolution = {builder.History("convolution", projected, inputs, convolution_.columns),
                        builder.Vector(WeightSource::Rows(convolution_, channels)),
                        convolution_.columns},
        .convolved = builder.Rows(inputs),
        .beta_alpha = projected.From(inputs + results.width),
        .decay_rates = builder.Vector(WeightSource::Columns(decay_rates_, heads)),
        .alpha_bias = builder.Vector(WeightSource::Columns(alpha_bias_, heads)),
        .state = builder.State("recurrence", int64_t{results.width} * head_dim_),
        .norm = builder.Vector(norm_),
        .epsilon = epsilon_,
        .gates = projected.From(inputs),
        .gates_by_silu = gate_ == OutputGate::kSilu,
        .out = results});
    if (out.rows.empty()) return;
    builder.Emit(op::Gemm{results, builder.Matrix(WeightSource::Columns(output_, values)), out});
  }

 private:
  int key_heads_;
  int value_heads_;
  int head_dim_;
  float epsilon_;
  OutputGate gate_;
  std::array<TensorView, 2> qkv_gate_, beta_alpha_;
  TensorView convolution_;  // A row of taps for each row of qkv.
  TensorView decay_rates_, alpha_bias_, norm_, output_;
};

}  // namespace

std::shared_ptr<const Mixer> GatedDeltaNet(const LayerReader& layer, OutputGate gate) {
  return std::make_shared<DeltaNet>(layer, gate);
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

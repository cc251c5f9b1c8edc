// gpt-oss: attention with sinks, to a sliding window in every other layer, then routed experts.
// Every matrix in a layer has a bias.
#include "common/model/blocks/attention.h"
#include "common/model/blocks/feed_forward.h"
#include "common/model/family.h"

namespace yoke {
namespace {

// No settings hold these.
constexpr SwiGluForm kActivation = {.limit = 7, .alpha = 1.702F, .up_offset = 1};

void ReadSettings(ModelReader& file, ModelSpec& model) {
  // Older files do not record that YaRN's ramp is not rounded.
  model.rope = ReadRope(file, file.HeadDim(model.hidden), /*truncates=*/false);
  file.RefuseOtherThan("rope.freq_base_swa", ReadRopeBase(file));
  file.RefuseOtherThan("rope.dimension_count_swa", model.rope.rotary_dim());
}

Layer ReadLayer(const LayerReader& layer) {
  const int window = layer.file.Count("attention.sliding_window", kMaxWidth);
  const int period = layer.file.Count("attention.sliding_window_pattern", kMaxWidth, 2);
  // The context is planned and cached by its KV pages, which only full attention has.
  layer.file.Require(period <= std::ssize(layer.model.layers),
                     "%s leaves the model no full-attention layer, which is not supported",
                     layer.file.Key("attention.sliding_window_pattern"));
  const AttentionOptions attention = {
      .qkv_bias = true,
      .output_bias = true,
      .sinks = true,
      .sliding_window = (layer.index + 1) % period == 0 ? 0 : window};
  return {.mixer = GroupedQueryAttention(layer, attention),
          .ffn = Moe(layer, {.has_biases = true, .activation = kActivation}),
          .mixer_residual = PreNorm(layer, "attn_norm.weight"),
          .ffn_residual = PreNorm(layer, "post_attention_norm.weight")};
}

}  // namespace

extern const Family kGptOss = {
    .architecture = "gpt-oss", .read_settings = ReadSettings, .read_layer = ReadLayer};

}  // namespace yoke

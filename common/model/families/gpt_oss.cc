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

// The setting is a flag for each layer, or the period of the full layers.
std::vector<int64_t> ReadSlidingLayers(ModelReader& file, const ModelSpec& model) {
  constexpr const char* kKey = "attention.sliding_window_pattern";
  std::vector<int64_t> slides(model.layers.size());
  if (file.Integers(kKey).size() > 1) {
    slides = file.List<int64_t>(kKey, slides.size());
  } else {
    const int period = file.Count(kKey, kMaxWidth, 2);
    for (int i = 0; i < std::ssize(slides); ++i) slides[i] = (i + 1) % period;
  }
  // The context is planned and cached by its KV pages, which only full attention has.
  file.Require(std::ranges::count(slides, 0) > 0,
               "%s leaves the model no full-attention layer, which is not supported",
               file.Key(kKey));
  return slides;
}

Layer ReadLayer(const LayerReader& layer) {
  const int window = layer.file.Count("attention.sliding_window", kMaxWidth);
  layer.Vector("attn_output.bias", layer.model.hidden);  // Optional in other families.
  const AttentionOptions attention = {
      .sinks = true,
      .sliding_window = ReadSlidingLayers(layer.file, layer.model)[layer.index] != 0 ? window : 0};
  return {.mixer = GroupedQueryAttention(layer, attention),
          .ffn = Moe(layer, {.has_biases = true, .activation = kActivation}),
          .mixer_residual = PreNorm(layer, "attn_norm.weight"),
          .ffn_residual = PreNorm(layer, "post_attention_norm.weight")};
}

}  // namespace

extern const Family kGptOss = {
    .architecture = "gpt-oss", .read_settings = ReadSettings, .read_layer = ReadLayer};

}  // namespace yoke

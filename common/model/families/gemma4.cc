// Gemma 4's text model: mostly sliding-window attention, then a dense GeGLU block, and in the
// mixture routed experts beside it. Each block has a norm on both sides.
#include <cmath>

#include "common/model/blocks/attention.h"
#include "common/model/blocks/feed_forward.h"
#include "common/model/family.h"

namespace yoke {
namespace {

constexpr const char* kPatternKey = "attention.sliding_window_pattern";

void ReadSettings(ModelReader& file, ModelSpec& model) {
  constexpr const char* kCapKey = "final_logit_softcapping";
  constexpr const char* kPerLayerKey = "embedding_length_per_layer_input";
  model.embedding_scale = std::sqrt(static_cast<float>(model.hidden));
  if (file.Number(kCapKey, 0) != 0) model.logit_cap = static_cast<float>(file.Positive(kCapKey));
  file.Require(file.Number(kPerLayerKey, 0) == 0,
               "%s asks for per-layer embeddings, as in E2B and E4B, which are not supported",
               file.Key(kPerLayerKey));
  file.Require(std::ranges::count(file.List<int64_t>(kPatternKey, model.layers.size()), 0) > 0,
               "%s leaves the model no full-attention layer, which is not supported",
               file.Key(kPatternKey));
}

Mixer ReadAttention(const LayerReader& layer) {
  ModelReader& file = layer.file;
  AttentionOptions options = {
      .qk_norm = true,
      .value_norm = true,
      .has_values = layer.Has("attn_v.weight") || layer.Has("attn_qkv.weight"),
      .scale = 1,
      .sliding_window = 0};
  // The model's RoPE, which turns only a quarter of a head, is that of the full layers.
  if (layer.Listed<int64_t>(kPatternKey) != 0) {
    const int head_dim = file.HeadWidth("attention.key_length_swa", kSparseHeadDims);
    options.sliding_window = file.Count("attention.sliding_window", kMaxWidth);
    options.rope = PlainRope(file.Within("rope.dimension_count_swa", 2, head_dim, head_dim),
                             file.Positive("rope.freq_base_swa", 1e4));
  }
  return GroupedQueryAttention(layer, options);
}

Layer ReadLayer(const LayerReader& layer) {
  const int hidden = layer.model.hidden;
  const auto norm = [&](const char* name) { return layer.Vector(name, hidden); };
  Layer result = {.mixer = ReadAttention(layer),
                  .ffn = DenseFfn(layer, kGeGlu),
                  .mixer_residual = {norm("attn_norm.weight"), norm("post_attention_norm.weight")},
                  .ffn_residual = {norm("ffn_norm.weight"), norm("post_ffw_norm.weight")}};
  if (constexpr const char* kScale = "layer_output_scale.weight"; layer.Has(kScale)) {
    result.ffn_residual.scale = layer.Vector(kScale, 1);
  }
  if (!layer.Has("ffn_gate_inp.weight")) return result;

  FeedForward ffn = Moe(layer, {.activation = kGeGlu});
  ffn.dense = result.ffn.dense;
  ffn.dense_activation = kGeGlu;
  ffn.experts_norm = norm("pre_ffw_norm_2.weight");
  ffn.router_norm = norm("ffn_gate_inp.scale");
  ffn.router_norm_scale = 1 / std::sqrt(static_cast<float>(hidden));
  result.ffn = std::move(ffn);
  result.ffn_residual.part_norms = {norm("post_ffw_norm_1.weight"), norm("post_ffw_norm_2.weight")};
  return result;
}

}  // namespace

extern const Family kGemma4 = {
    .architecture = "gemma4", .read_settings = ReadSettings, .read_layer = ReadLayer};

}  // namespace yoke

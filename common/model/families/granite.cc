// Granite: Llama's layers, dense or with routed experts, and four constant multipliers.
#include "common/model/blocks/attention.h"
#include "common/model/blocks/feed_forward.h"
#include "common/model/family.h"

namespace yoke {
namespace {

constexpr Rename kMoeRenames[] = {
    {"expert_count", "num_local_experts"},
    {"ffn_gate_inp.weight", "block_sparse_moe.router.layer.weight"},
    {"ffn_gate_up_exps.weight", "block_sparse_moe.input_linear.weight"},
    {"ffn_down_exps.weight", "block_sparse_moe.output_linear.weight"},
};

constexpr Rename kGranite4Renames[] = {
    {"feed_forward_length", "shared_intermediate_size"},
    {"ffn_gate_up.weight", "shared_mlp.input_linear.weight"},
    {"ffn_down.weight", "shared_mlp.output_linear.weight"},
};

void ReadSettings(ModelReader& file, ModelSpec& model) {
  model.embedding_scale = static_cast<float>(file.Positive("embedding_scale", 1));
  model.residual_scale = static_cast<float>(file.Positive("residual_scale", 1));
  model.logit_scale = static_cast<float>(1 / file.Positive("logit_scale", 1));
  file.Require(file.Flag("rope.scaling.finetuned", true),
               "%s turns RoPE off, which is not supported", file.Key("rope.scaling.finetuned"));
}

// Some Granite 4 models have neither Mamba layers nor experts, despite their type.
void ReadGranite4Settings(ModelReader& file, ModelSpec& model) {
  file.Require(!file.Texts("layer_types").empty(),
               "without layer_types all layers are \"mamba\", which is not supported");
  file.Require(file.Has("position_embedding_type"),
               "without position_embedding_type there is no RoPE, which is not supported");
  ReadSettings(file, model);
}

template <bool kHasExperts>
Layer ReadLayer(const LayerReader& layer) {
  ModelReader& file = layer.file;
  // Without the setting, Transformers takes 1 and llama.cpp the usual.
  const bool is_usual = file.gguf() && !file.Has("attention.scale");
  const AttentionOptions attention = {
      .rope_pairs = file.gguf() ? RopePairs::kAdjacent : RopePairs::kHalves,
      .scale = is_usual ? 0 : static_cast<float>(file.Positive("attention.scale", 1))};
  return {.mixer = GroupedQueryAttention(layer, attention),
          .ffn = kHasExperts ? Moe(layer, {.width_key = "feed_forward_length"}) : DenseFfn(layer),
          .mixer_residual = PreNorm(layer, "attn_norm.weight"),
          .ffn_residual = PreNorm(layer, "ffn_norm.weight")};
}

}  // namespace

extern const Family kGranite = {"granite", {"granite"}, ReadSettings, ReadLayer<false>};
extern const Family kGranite4 = {
    "granite", {"granitemoehybrid", kGranite4Renames}, ReadGranite4Settings, ReadLayer<false>};
extern const Family kGraniteMoe = {
    "granitemoe", {"granitemoe", kMoeRenames}, ReadSettings, ReadLayer<true>};

}  // namespace yoke

// Qwen3, Qwen3-MoE and the text model of Qwen3-VL: attention with QK-norm, then a dense block or
// routed experts.
#include "common/model/blocks/attention.h"
#include "common/model/blocks/feed_forward.h"
#include "common/model/family.h"

namespace yoke {
namespace {

constexpr Rename kMoeRenames[] = {
    {"expert_count", "num_experts"},
    {"expert_count", "num_local_experts"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"ffn_gate_inp.weight", "mlp.gate.weight"},
    {"ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"},
    {"ffn_down_exps.weight", "mlp.experts.down_proj"},
};

void ReadMoeSettings(ModelReader& file, ModelSpec& /*model*/) {
  if (file.gguf()) return;
  file.RefuseOtherThan("num_local_experts", file.Count("expert_count", kMaxExperts));
  file.Require(file.Flag("norm_topk_prob", false),
               "norm_topk_prob is not set, but Yoke always scales the chosen experts' weights to "
               "sum to 1");
}

template <bool kHasExperts>
Layer ReadLayer(const LayerReader& layer) {
  return {.mixer = GroupedQueryAttention(layer, {.qk_norm = true}),
          .ffn = kHasExperts ? Moe(layer) : DenseFfn(layer),
          .mixer_residual = PreNorm(layer, "attn_norm.weight"),
          .ffn_residual = PreNorm(layer, "ffn_norm.weight")};
}

}  // namespace

extern const Family kQwen3 = {.architecture = "qwen3",
                              .hugging_face = {.model_type = "qwen3", .default_head_dim = 128},
                              .read_layer = ReadLayer<false>};

extern const Family kQwen3Moe = {.architecture = "qwen3moe",
                                 .hugging_face = {"qwen3_moe", kMoeRenames},
                                 .read_settings = ReadMoeSettings,
                                 .read_layer = ReadLayer<true>};

extern const Family kQwen3VlMoe = {.architecture = "qwen3vlmoe", .read_layer = ReadLayer<true>};

}  // namespace yoke

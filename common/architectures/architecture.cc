#include "common/architectures/architecture.h"

#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "common/files/errors.h"

namespace yoke {
namespace {

constexpr SettingNames kGgufSettings = {
    .layers = "block_count",
    .context = "context_length",
    .vocabulary = "vocab_size",
    .hidden = "embedding_length",
    .heads = "attention.head_count",
    .kv_heads = "attention.head_count_kv",
    .head_width = "attention.key_length",
    .dense_width = "feed_forward_length",
    .experts_per_row = "expert_used_count",
    .norm_epsilon = "attention.layer_norm_rms_epsilon",
    .attention_scale = "attention.scale",
    .embedding_scale = "embedding_scale",
    .residual_scale = "residual_scale",
    .logit_divisor = "logit_scale",
};

constexpr SettingNames kHuggingFaceSettings = {
    .layers = "num_hidden_layers",
    .context = "max_position_embeddings",
    .vocabulary = "vocab_size",
    .hidden = "hidden_size",
    .heads = "num_attention_heads",
    .kv_heads = "num_key_value_heads",
    .head_width = "head_dim",
    .dense_width = "intermediate_size",
    .experts_per_row = "num_experts_per_tok",
    .norm_epsilon = "rms_norm_eps",
    .attention_scale = "attention_multiplier",
    .embedding_scale = "embedding_multiplier",
    .residual_scale = "residual_multiplier",
    .logit_divisor = "logits_scaling",
};

constexpr TensorNames kGgufTensors = {
    .embedding = "token_embd.weight",
    .final_norm = "output_norm.weight",
    .head = "output.weight",
    .layer = "blk.",
    .attention_norm = "attn_norm.weight",
    .query = "attn_q.weight",
    .key = "attn_k.weight",
    .value = "attn_v.weight",
    .fused_qkv = "attn_qkv.weight",
    .output = "attn_output.weight",
    .query_norm = "attn_q_norm.weight",
    .key_norm = "attn_k_norm.weight",
    .feed_forward_norm = "ffn_norm.weight",
    .gate = "ffn_gate.weight",
    .up = "ffn_up.weight",
    .down = "ffn_down.weight",
};

constexpr TensorNames kHuggingFaceTensors = {
    .embedding = "model.embed_tokens.weight",
    .final_norm = "model.norm.weight",
    .head = "lm_head.weight",
    .layer = "model.layers.",
    .attention_norm = "input_layernorm.weight",
    .query = "self_attn.q_proj.weight",
    .key = "self_attn.k_proj.weight",
    .value = "self_attn.v_proj.weight",
    .output = "self_attn.o_proj.weight",
    .query_norm = "self_attn.q_norm.weight",
    .key_norm = "self_attn.k_norm.weight",
    .feed_forward_norm = "post_attention_layernorm.weight",
    .gate = "mlp.gate_proj.weight",
    .up = "mlp.up_proj.weight",
    .down = "mlp.down_proj.weight",
};

constexpr ExpertNames GgufExperts(std::string_view width_key) {
  return {
      .count_key = "expert_count",
      .width_key = width_key,
      .router = "ffn_gate_inp.weight",
      .gate = "ffn_gate_exps.weight",
      .up = "ffn_up_exps.weight",
      .down = "ffn_down_exps.weight",
      .fused_gate_up = "ffn_gate_up_exps.weight",
  };
}

constexpr ExpertNames kQwenGgufExperts = GgufExperts("expert_feed_forward_length");
constexpr ExpertNames kGraniteGgufExperts = GgufExperts("feed_forward_length");

constexpr ExpertNames kQwenHuggingFaceExperts = {
    .count_key = "num_experts",
    .other_count_key = "num_local_experts",
    .width_key = "moe_intermediate_size",
    .router = "mlp.gate.weight",
    .down = "mlp.experts.down_proj",
    .fused_gate_up = "mlp.experts.gate_up_proj",
    .each = "mlp.experts.",
    .each_gate = "gate_proj.weight",
    .each_up = "up_proj.weight",
    .each_down = "down_proj.weight",
};

constexpr ExpertNames kGraniteHuggingFaceExperts = {
    .count_key = "num_local_experts",
    .width_key = "intermediate_size",
    .router = "block_sparse_moe.router.layer.weight",
    .down = "block_sparse_moe.output_linear.weight",
    .fused_gate_up = "block_sparse_moe.input_linear.weight",
};

constexpr FusedDenseNames kGraniteSharedMlp = {
    .width_key = "shared_intermediate_size",
    .gate_up = "shared_mlp.input_linear.weight",
    .down = "shared_mlp.output_linear.weight",
};

constexpr Architecture kArchitectures[] = {
    {
        .gguf = {.name = "llama", .rope_adjacent_pairs = true},
        .hugging_face = {.name = "llama"},
    },
    {
        .gguf = {.name = "qwen3"},
        .hugging_face = {.name = "qwen3", .default_head_width = 128},
        .head_norms = true,
    },
    {
        .gguf = {.name = "qwen3moe", .experts = &kQwenGgufExperts},
        .hugging_face = {.name = "qwen3_moe",
                         .experts = &kQwenHuggingFaceExperts,
                         .normalised_routing_key = "norm_topk_prob"},
        .head_norms = true,
    },
    {
        .gguf = {.name = "granite", .rope_adjacent_pairs = true},
        .hugging_face = {.name = "granite"},
        .multipliers = true,
    },
    {
        // Some Granite 4 models have neither Mamba layers nor experts, despite their type.
        .gguf = {.name = "granite"},
        .hugging_face = {.name = "granitemoehybrid",
                         .fused_dense = &kGraniteSharedMlp,
                         .is_mamba_by_default = true},
        .multipliers = true,
    },
    {
        .gguf = {.name = "granitemoe",
                 .experts = &kGraniteGgufExperts,
                 .rope_adjacent_pairs = true},
        .hugging_face = {.name = "granitemoe", .experts = &kGraniteHuggingFaceExperts},
        .multipliers = true,
    },
    {
        .gguf = {.name = "qwen35moe", .experts = &kQwenGgufExperts},
        .custom = &kQwen35MoeLayers,
        .head_norms = true,
        .takes_images = true,
    },
    {
        .gguf = {.name = "qwen4exp", .experts = &kQwenGgufExperts},
        .custom = &kQwen4ExpLayers,
        .head_norms = true,
        .takes_images = true,
    },
    {
        .gguf = {.name = "deepseek4", .experts = &kQwenGgufExperts, .rope_adjacent_pairs = true},
        .custom = &kDeepSeek4Layers,
        .gating = Gating::kRootSoftplus,
    },
};

}  // namespace

absl::StatusOr<Naming> FindNaming(const ModelFiles& files) {
  const bool gguf = files.format == ModelFormat::kGguf;
  ASSIGN_OR_RETURN(const std::string name,
                   files.metadata.Text(gguf ? "general.architecture" : "model_type"));
  std::vector<std::string> known;
  for (const Architecture& architecture : kArchitectures) {
    const Dialect& dialect = gguf ? architecture.gguf : architecture.hugging_face;
    if (dialect.name.empty()) continue;
    if (dialect.name == name) {
      return Naming{&architecture, &dialect, gguf ? &kGgufSettings : &kHuggingFaceSettings,
                    gguf ? &kGgufTensors : &kHuggingFaceTensors};
    }
    if (known.empty() || known.back() != dialect.name) known.emplace_back(dialect.name);
  }
  return Invalid("unknown architecture %s; Yoke runs %s%s", Quoted(name),
                 absl::StrJoin(known, ", "), gguf ? "" : ", and others from GGUF files");
}

}  // namespace yoke

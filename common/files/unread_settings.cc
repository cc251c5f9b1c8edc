#include "common/files/unread_settings.h"

#include <fnmatch.h>

#include <algorithm>

#include "common/files/errors.h"

namespace yoke {
namespace {

// Keys here are shell patterns. A leading dot stands for the architecture's prefix.
struct Unsupported {
  const char* key;
  const char* feature;
  // The values that turn the feature off. A flag counts as 0 or 1, and a list by its members.
  std::vector<std::variant<double, std::string_view>> off;
};

struct Catalogue {
  std::vector<Unsupported> unsupported;
  std::vector<const char*> harmless;
};

// The keys that llama.cpp's converter writes or its loader reads.
const Catalogue& GgufCatalogue() {
  static const Catalogue catalogue = {
      {
          {"general.type",
           "a file that is not a whole model",
           {"model", "mmproj", "clip-vision", "projector"}},
          {"prism.hadamard.version", "weights in a rotated basis", {}},
          {"prism.hadamard.*", "weights in a rotated basis", {0.0}},
          {"xielu.*", "the xIELU activation", {}},
          {"diffusion.*", "diffusion decoding", {0.0}},

          {".attention.causal", "bidirectional attention", {1.0}},
          {".attention.clamp_kqv", "clipped queries, keys and values", {0.0}},
          {".attention.qk_clip", "clipped queries and keys", {0.0}},
          {".attention.max_alibi_bias", "ALiBi", {0.0}},
          {".attention.rope_pattern", "layers without RoPE", {1.0}},
          {".attention.shared_kv_layers", "layers that share a KV cache", {0.0}},
          {".attention.kv_source_*", "layers that share a KV cache", {}},
          {".attention.temperature_*", "attention temperature", {0.0}},
          {".attention.output_scale", "this scale", {0.0, 1.0}},
          {".attention.value_scale", "this scale", {0.0, 1.0}},
          {".embedding_scale", "this scale", {0.0, 1.0}},
          {".residual_scale", "this scale", {0.0, 1.0}},
          {".logit_scale", "this scale", {0.0, 1.0}},
          {".*_logit_*capping", "logit soft-capping", {0.0}},
          {".hidden_activation", "activations other than SiLU", {"silu", "swiglu", "swish"}},
          {".swiglu_clamp*", "a clamped SwiGLU", {0.0}},
          {".expert_group_count", "routing by groups of experts", {0.0, 1.0}},
          {".leading_dense_block_count", "leading dense layers", {0.0}},
          {".use_parallel_residual", "parallel attention and feed-forward blocks", {0.0}},
          {".swin_norm", "post-norms", {0.0}},
          {".attention.*_mla", "latent attention", {0.0}},
          {".num_loops", "looped layers", {0.0, 1.0}},
          {".loop.count", "looped layers", {0.0, 1.0}},
          {".hyper_connection.single_pass", "single-pass hyper-connections", {0.0}},
          {".rope.section_order", "another order of M-RoPE's sections", {"tyxz"}},
          {".rope.scaling.alpha", "NTK scaling of RoPE", {0.0, 1.0}},
          {".rope.scaling.attn_factor", "a further factor on RoPE", {1.0}},
          {".rope.scaling.yarn_ext_factor", "this variant of YaRN", {1.0, -1.0}},
          {".rope.scaling.yarn_log_multiplier", "this variant of YaRN", {0.0}},
          {".norm_top_k_prob", "routing weights that do not sum to 1", {1.0}},
          {".classifier_free_guidance", "classifier-free guidance", {0.0}},
          {".pooling_type", "embedding and reranking models", {0.0}},
          {".classifier.*", "classifiers", {}},
          {".decision.*", "classifiers", {}},
          {"clip.use_silu", "SiLU in the vision encoder", {0.0}},

          {"tokenizer.ggml.add_eos_token", "an end token after the prompt", {0.0}},
          {"tokenizer.ggml.add_space_prefix", "a space before the prompt", {0.0}},
          {"tokenizer.ggml.metaspace.prepend_scheme", "a space before the prompt", {"never"}},
          {"tokenizer.ggml.remove_extra_whitespaces", "normalisers other than NFC", {0.0}},
          {"tokenizer.ggml.precompiled_charsmap", "normalisers other than NFC", {}},
          {"tokenizer.ggml.normalizer.lowercase", "normalisers other than NFC", {0.0}},
          {"tokenizer.ggml.normalizer.strip_accents", "normalisers other than NFC", {0.0}},
          {"tokenizer.ggml.normalizer.nf[kd]*", "normalisers other than NFC", {0.0}},
          {"tokenizer.ggml.dna_auto_tags", "DNA tags", {0.0}},
      },
      {// The tokenizer and the sampling defaults have readers of their own.
       "tokenizer.ggml.model", "tokenizer.ggml.pre", "tokenizer.ggml.tokens",
       "tokenizer.ggml.token_type*", "tokenizer.ggml.merges", "tokenizer.ggml.scores",
       "tokenizer.ggml.*_token_id", "tokenizer.ggml.eos_token_ids", "tokenizer.ggml.add_bos_token",
       "tokenizer.ggml.suppress_tokens", "tokenizer.ggml.normalizer.nfc",
       "tokenizer.chat_template*", "general.sampling.temp", "general.sampling.top_[kp]",
       "general.sampling.min_p", "general.sampling.penalty_repeat",
       // Cleaning up spaces would change generated code, so replies never get it.
       "tokenizer.ggml.clean_spaces", "tokenizer.ggml.add_sep_token",
       "tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token",
       "tokenizer.huggingface.json",
       // Notes on the file. The first two take in all of `general` but `general.sampling`.
       "general.[!s]*", "general.s[!a]*", "split.*", "quantize.*",
       // Converters copy these whether or not a tensor or another setting puts them to use.
       ".feed_forward_length", ".expert_feed_forward_length", ".expert_used_count",
       ".expert_shared_feed_forward_length", ".expert_group_used_count",
       ".attention.layer_norm_epsilon", ".attention.sliding_window_pattern", ".rope.freq_base_swa",
       ".rope.scaling.factor", ".rope.scaling.finetuned", ".rope.scaling.original_context_length",
       ".rope.scaling.yarn_beta_*", ".ssm.conv_kernel", ".ssm.inner_size", ".ssm.state_size",
       ".ssm.time_step_rank", ".ssm.group_count", ".tensor_data_layout",
       ".embedding_length_per_layer_input", ".embedding_length_out",
       // These concern only images.
       ".rope.dimension_sections", ".*_token_id", ".vision.*", ".audio.*", ".*mrope_*",
       ".n_deepstack_layers", ".deepstack_mapping", "clip.has_*", "clip.projector_type"}};
  return catalogue;
}

// The keys that Transformers writes to config.json, and those that fine-tuning tools add.
const Catalogue& ConfigCatalogue() {
  static const Catalogue catalogue = {
      {
          {"attention_bias", "biases", {0.0}},
          {"mlp_bias", "biases", {0.0}},
          {"is_causal", "bidirectional attention", {1.0}},
          {"use_bidirectional_attention", "bidirectional attention", {0.0}},
          {"clip_qkv", "clipped queries, keys and values", {}},
          {"no_rope_layers", "layers without RoPE", {1.0}},
          {"rope_interleaved", "interleaved RoPE", {0.0}},
          {"rope_*.full_attention.*", "RoPE settings by layer type", {}},
          {"rope_*.extrapolation_factor", "this variant of YaRN", {1.0}},
          {"position_embedding_type", "position embeddings other than RoPE", {"rope"}},
          {"normalization_function", "norms other than RMSNorm", {"rmsnorm"}},
          {"*_logit_softcapping", "logit soft-capping", {0.0}},
          {"embedding_multiplier", "this scale", {1.0}},
          {"residual_multiplier", "this scale", {1.0}},
          {"logits_scaling", "this scale", {1.0}},
          {"routed_scaling_factor", "this scale", {1.0}},
          {"scoring_func", "router scores other than softmax", {"softmax"}},
          {"n_group", "routing by groups of experts", {1.0}},
          {"mlp_only_layers", "dense layers in a mixture of experts", {}},
          {"decoder_sparse_step", "dense layers in a mixture of experts", {1.0}},
          {"num_local_experts", "experts", {0.0}},
      },
      {// Notes, and the concerns of the tokenizer, of training and of other runtimes.
       "_*", "architectures", "model_type", "*dtype", "*_version", "*_token_id", "*dropout",
       "init_method", "initializer_range", "pretraining_tp", "router_aux_loss_coef", "output_*",
       "use_cache", "use_mrope", "is_llama_config", "unsloth_*", "transformers.js_config.*",
       // These are there whether or not a tensor or another setting puts them to use.
       "intermediate_size", "num_experts_per_tok", "max_window_layers", "mamba_*", "rope_*.type",
       "*original_max_position_embeddings"}};
  return catalogue;
}

const Catalogue& GenerationCatalogue() {
  static const Catalogue catalogue = {
      {
          {"*suppress_tokens", "suppressed tokens", {}},
          {"bad_words_ids", "suppressed tokens", {}},
          {"sequence_bias", "biases on tokens", {}},
          {"forced_*", "forced tokens", {}},
      },
      {// The sampling defaults have a reader of their own, and the request limits a reply.
       "do_sample", "temperature", "top_[kp]", "min_p", "repetition_penalty", "max_length",
       "max_new_tokens", "_*", "*_token_id", "*_version", "use_cache", "*_implementation",
       "output_*", "trust_remote_code"}};
  return catalogue;
}

bool Matches(std::string_view pattern, const std::string& key, const ReadKeys& read) {
  const std::string whole = pattern.starts_with('.') ? read.prefix + std::string(pattern.substr(1))
                                                     : std::string(pattern);
  return fnmatch(whole.c_str(), key.c_str(), 0) == 0;
}

template <typename T>
bool IsOff(const Unsupported& setting, const T& value) {
  using Off = decltype(setting.off)::value_type;
  if constexpr (std::is_arithmetic_v<T>) {
    return std::ranges::count(setting.off, Off(static_cast<double>(value))) > 0;
  } else if constexpr (std::is_same_v<T, std::string>) {
    return std::ranges::count(setting.off, Off(std::string_view(value))) > 0;
  } else {
    return std::ranges::all_of(value, [&](const auto& member) { return IsOff(setting, member); });
  }
}

// One file's unread settings.
class Leftovers {
 public:
  Leftovers(const Metadata& settings, const Catalogue& catalogue, const ReadKeys& read)
      : settings_(settings), catalogue_(catalogue), read_(read) {}

  absl::Status RefuseUnsupported() const {
    for (const Unsupported& setting : catalogue_.unsupported) {
      for (const auto& [key, value] : settings_.values()) {
        if (!Matches(setting.key, key, read_) || read_.names.contains(key)) continue;
        if (std::visit([&](const auto& given) { return IsOff(setting, given); }, value)) continue;
        return Invalid("the setting %s asks for %s, which Yoke does not support in this model",
                       Quoted(key), setting.feature);
      }
    }
    return absl::OkStatus();
  }

  void AppendUnknown(std::vector<std::string>& keys) const {
    for (const auto& [key, value] : settings_.values()) {
      const auto matches = [&](const char* pattern) { return Matches(pattern, key, read_); };
      // Publishers sign their files with strings under names of their own.
      const bool is_note = std::holds_alternative<std::string>(value) &&
                           !key.starts_with(read_.prefix) && !key.starts_with("tokenizer.");
      if (is_note || read_.names.contains(key) ||
          std::ranges::any_of(catalogue_.harmless, matches) ||
          std::ranges::any_of(catalogue_.unsupported, matches, &Unsupported::key)) {
        continue;
      }
      keys.push_back(key);
    }
  }

 private:
  const Metadata& settings_;
  const Catalogue& catalogue_;
  const ReadKeys& read_;
};

std::vector<Leftovers> LeftoversOf(const ModelFiles& files, const ReadKeys& read) {
  if (files.format == ModelFormat::kGguf) return {{files.metadata, GgufCatalogue(), read}};
  return {{files.metadata, ConfigCatalogue(), read},
          {files.generation, GenerationCatalogue(), read}};
}

}  // namespace

absl::Status RefuseUnsupportedSettings(const ModelFiles& files, const ReadKeys& read) {
  for (const Leftovers& file : LeftoversOf(files, read)) RETURN_IF_ERROR(file.RefuseUnsupported());
  return absl::OkStatus();
}

std::vector<std::string> FindUnknownSettings(const ModelFiles& files, const ReadKeys& read) {
  std::vector<std::string> keys;
  for (const Leftovers& file : LeftoversOf(files, read)) file.AppendUnknown(keys);
  return keys;
}

}  // namespace yoke

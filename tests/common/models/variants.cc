#include "tests/common/models/variants.h"

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "common/program/tensor_view.h"

namespace yoke::testing {
namespace {

using namespace std::string_literals;

constexpr int kHeadWidth = 64;
constexpr int kDeltaDim = 128;
constexpr int kQwenExperts = 8;
constexpr const char* kLayers[] = {"blk.0.", "blk.1."};

// Item `index` along the outermost dimension.
TestTensor Item(const TestTensor& tensor, int64_t index) {
  const size_t bytes = tensor.bytes.size() / tensor.shape[0];
  return {tensor.type,
          {tensor.shape.begin() + 1, tensor.shape.end()},
          tensor.bytes.substr(index * bytes, bytes)};
}

TestTensor Stack(const std::vector<TestTensor>& items) {
  TestTensor stack{items[0].type, items[0].shape};
  stack.shape.insert(stack.shape.begin(), std::ssize(items));
  for (const TestTensor& item : items) stack.bytes += item.bytes;
  return stack;
}

TestTensor JoinRows(TestTensor first, const TestTensor& second) {
  first.shape[0] += second.shape[0];
  first.bytes += second.bytes;
  return first;
}

// Widens `tensor` to float32, and multiplies it by `factor`.
void Scale(TestTensor& tensor, float factor) {
  const auto count = static_cast<int>(tensor.bytes.size() / FormatOf(tensor.type).block_bytes);
  std::vector<float> values = ReadFloats(
      {reinterpret_cast<const std::byte*>(tensor.bytes.data()), 0, tensor.type, 1, count});
  for (float& value : values) value *= factor;
  tensor.type = WeightType::kF32;
  tensor.bytes.assign(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
}

// Cuts the outermost dimension into units of `size`, and takes those that `order` lists.
TestTensor TakeUnits(const TestTensor& tensor, int size, const std::vector<int>& order) {
  std::vector<TestTensor> items;
  for (const int unit : order) {
    for (int i = 0; i < size; ++i) items.push_back(Item(tensor, unit * size + i));
  }
  return Stack(items);
}

// The same for the columns of a matrix.
TestTensor TakeColumnUnits(const TestTensor& matrix, int size, const std::vector<int>& order) {
  std::vector<TestTensor> rows(matrix.shape[0]);
  for (int i = 0; i < std::ssize(rows); ++i) rows[i] = TakeUnits(Item(matrix, i), size, order);
  return Stack(rows);
}

// Its two key heads each have two value heads, which lie apart in the reference file.
TestModel Qwen35MoeOfGroupedHeads() {
  const std::vector<int> values = {0, 2, 1, 3};
  const std::vector<int> channels = {0, 1, 2, 3, 4, 6, 5, 7};
  TestModel model = ReadReference("qwen35moe");
  for (auto& [name, tensor] : model.tensors) {
    const auto has = [&](const char* part) { return absl::StrContains(name, part); };
    if (has("attn_qkv") || has("ssm_conv1d")) tensor = TakeUnits(tensor, kDeltaDim, channels);
    if (has("attn_gate")) tensor = TakeUnits(tensor, kDeltaDim, values);
    if (has("ssm_a") || has("ssm_beta") || has("ssm_dt")) tensor = TakeUnits(tensor, 1, values);
    if (has("ssm_out")) tensor = TakeColumnUnits(tensor, kDeltaDim, values);
  }
  return model;
}

void RepeatDenseBlocksAsExperts(TestModel& model, const std::string& architecture) {
  model.metadata.insert(
      {{architecture + ".expert_count", 2}, {architecture + ".expert_used_count", 2}});
  for (const std::string layer : kLayers) {
    const TestTensor any = model.tensors.at(layer + "ffn_up.weight");
    model.tensors[layer + "ffn_gate_inp.weight"] = Stack({Item(any, 0), Item(any, 1)});
    for (const char* part : {"ffn_gate", "ffn_up", "ffn_down"}) {
      const TestTensor matrix = model.Take(layer + part + ".weight");
      model.tensors[layer + part + "_exps.weight"] = Stack({matrix, matrix});
    }
  }
}

void RenameArchitecture(TestModel& model, const std::string& from, const std::string& to) {
  Metadata::Values renamed;
  for (const auto& [key, value] : model.metadata) {
    renamed[absl::StrReplaceAll(key, {{from + ".", to + "."}})] = value;
  }
  renamed["general.architecture"] = to;
  model.metadata = renamed;
}

void FuseGateAndUp(TestModel& model) {
  for (const std::string layer : kLayers) {
    const TestTensor gates = model.Take(layer + "ffn_gate_exps.weight");
    const TestTensor ups = model.Take(layer + "ffn_up_exps.weight");
    std::vector<TestTensor> experts(gates.shape[0]);
    for (int i = 0; i < gates.shape[0]; ++i) experts[i] = JoinRows(Item(gates, i), Item(ups, i));
    model.tensors[layer + "ffn_gate_up_exps.weight"] = Stack(experts);
  }
}

// Moves each head's even rows before its odd ones, so that RoPE turns halves.
void UnpermuteHeads(TestModel& model) {
  for (const std::string layer : kLayers) {
    for (const char* name : {"attn_q.weight", "attn_k.weight", "attn_q.bias", "attn_k.bias"}) {
      if (!model.tensors.contains(layer + name)) continue;
      TestTensor& matrix = model.tensors.at(layer + name);
      std::vector<TestTensor> rows;
      for (int row = 0; row < matrix.shape[0]; ++row) {
        const int i = row % kHeadWidth;
        rows.push_back(Item(matrix, row - i + i % (kHeadWidth / 2) * 2 + i / (kHeadWidth / 2)));
      }
      matrix = Stack(rows);
    }
  }
}

using Renames = std::vector<std::pair<absl::string_view, absl::string_view>>;

TestModel ToHuggingFace(const TestModel& gguf, Metadata::Values config, Renames renames) {
  renames.insert(renames.end(), {{"blk.", "model.layers."},
                                 {"token_embd", "model.embed_tokens"},
                                 {"output_norm", "model.norm"},
                                 {"output.", "lm_head."},
                                 {"attn_norm", "input_layernorm"},
                                 {"attn_q.", "self_attn.q_proj."},
                                 {"attn_k.", "self_attn.k_proj."},
                                 {"attn_v.", "self_attn.v_proj."},
                                 {"attn_output.", "self_attn.o_proj."},
                                 {"attn_q_norm", "self_attn.q_norm"},
                                 {"attn_k_norm", "self_attn.k_norm"},
                                 {"ffn_norm", "post_attention_layernorm"},
                                 {"ffn_gate.", "mlp.gate_proj."},
                                 {"ffn_up.", "mlp.up_proj."},
                                 {"ffn_down.", "mlp.down_proj."}});
  config.insert({{"num_hidden_layers", 2},
                 {"max_position_embeddings", 8192},
                 {"vocab_size", 512},
                 {"num_attention_heads", 8},
                 {"head_dim", kHeadWidth}});
  TestModel model{.metadata = std::move(config)};
  for (const auto& [name, tensor] : gguf.tensors)
    model.tensors[absl::StrReplaceAll(name, renames)] = tensor;
  return model;
}

TestModel LlamaToHuggingFace(TestModel gguf, Metadata::Values config, const Renames& renames) {
  UnpermuteHeads(gguf);
  gguf.Take("rope_freqs.weight");
  config.insert({{"hidden_size", 64},
                 {"intermediate_size", 128},
                 {"num_key_value_heads", 2},
                 {"tie_word_embeddings", true},
                 {"rope_theta", 5e5},
                 {"rope_scaling.rope_type", "llama3"s},
                 {"rope_scaling.factor", 8.0},
                 {"rope_scaling.low_freq_factor", 1.0},
                 {"rope_scaling.high_freq_factor", 4.0},
                 {"rope_scaling.original_max_position_embeddings", 256}});
  return ToHuggingFace(gguf, std::move(config), renames);
}

TestModel QwenToHuggingFace(const TestModel& gguf, Metadata::Values config,
                            const Renames& renames) {
  config.insert({{"hidden_size", 128},
                 {"num_key_value_heads", 4},
                 {"rms_norm_eps", 1e-6},
                 {"rope_parameters.rope_type", "default"s},
                 {"rope_parameters.rope_theta", 1e6}});
  return ToHuggingFace(gguf, std::move(config), renames);
}

// The residual is kEmbeddingScale times the original's, and so the norms' epsilon must grow.
constexpr float kEmbeddingScale = 4;
constexpr float kResidualScale = 0.5;
constexpr float kAttentionScale = 0.25;  // Twice the usual.
constexpr float kLogitDivisor = 8;
constexpr double kGraniteEpsilon = 1e-5 * kEmbeddingScale * kEmbeddingScale;

TestModel GraniteToHuggingFace(const TestModel& gguf, Metadata::Values config,
                               const Renames& renames) {
  config.insert({{"rms_norm_eps", kGraniteEpsilon},
                 {"embedding_multiplier", kEmbeddingScale},
                 {"residual_multiplier", kResidualScale},
                 {"attention_multiplier", kAttentionScale},
                 {"logits_scaling", kLogitDivisor}});
  return LlamaToHuggingFace(gguf, std::move(config), renames);
}

}  // namespace

TestModel WithScales(TestModel model) {
  int turn = 0;
  for (auto [name, tensor] : std::map(model.tensors)) {
    const auto has = [&](const char* part) { return absl::StrContains(name, part); };
    const std::string scale_name = absl::StrReplaceAll(name, {{".weight", ".scale"}});
    const bool is_projection = has(".attn_") || (has(".ffn_") && !has("_inp")) || has(".ssm_") ||
                               name == "output.weight" || has("per_layer_token_embd");
    if (!is_projection || tensor.shape.size() < 2 || model.tensors.contains(scale_name)) continue;
    const bool is_stack = tensor.shape.size() == 3;
    std::vector<TestTensor> matrices(is_stack ? tensor.shape[0] : 1);
    std::vector<float> scales;
    for (TestTensor& matrix : matrices) {
      matrix = is_stack ? Item(tensor, std::ssize(scales)) : tensor;
      const int shift = 1 + turn++ % 11;
      if (matrix.type == WeightType::kMXFP4) {
        for (size_t i = 0; i < matrix.bytes.size(); i += FormatOf(matrix.type).block_bytes) {
          matrix.bytes[i] = static_cast<char>(matrix.bytes[i] + shift);
        }
      } else {
        Scale(matrix, static_cast<float>(1 << shift));
      }
      scales.push_back(1 / static_cast<float>(1 << shift));
    }
    model.tensors[name] = is_stack ? Stack(matrices) : matrices[0];
    model.tensors[scale_name] = {
        .shape = {std::ssize(scales)},
        .bytes = {reinterpret_cast<const char*>(scales.data()), scales.size() * sizeof(float)}};
  }
  return model;
}

TestModel FusedQwen3Moe() {
  TestModel model = ReadReference("qwen3moe");
  FuseGateAndUp(model);
  for (const std::string layer : kLayers) {
    model.tensors[layer + "attn_qkv.weight"] =
        JoinRows(JoinRows(model.Take(layer + "attn_q.weight"), model.Take(layer + "attn_k.weight")),
                 model.Take(layer + "attn_v.weight"));
  }
  return model;
}

TestModel HuggingFaceLlama() {
  return LlamaToHuggingFace(ReadReference("llama"),
                            {{"model_type", "llama"s}, {"rms_norm_eps", 1e-5}}, {});
}

TestModel HuggingFaceQwen3Moe(bool fused) {
  TestModel model = ReadReference("qwen3moe");
  if (fused) {
    FuseGateAndUp(model);
  } else {
    for (const std::string layer : kLayers) {
      for (const char* part : {"gate", "up", "down"}) {
        const TestTensor stack = model.Take(layer + "ffn_" + part + "_exps.weight");
        for (int i = 0; i < kQwenExperts; ++i) {
          model.tensors[layer + "mlp.experts." + std::to_string(i) + "." + part + "_proj.weight"] =
              Item(stack, i);
        }
      }
    }
  }
  return QwenToHuggingFace(model,
                           {{"model_type", "qwen3_moe"s},
                            {"num_experts", kQwenExperts},
                            {"num_experts_per_tok", 2},
                            {"moe_intermediate_size", 64},
                            {"norm_topk_prob", true}},
                           {{"ffn_gate_inp", "mlp.gate"},
                            {"ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"},
                            {"ffn_down_exps.weight", "mlp.experts.down_proj"}});
}

TestModel DenseGranite() {
  TestModel model = ReadReference("llama");
  RenameArchitecture(model, "llama", "granite");
  model.metadata["granite.attention.layer_norm_rms_epsilon"] = kGraniteEpsilon;
  model.metadata.insert({{"granite.embedding_scale", kEmbeddingScale},
                         {"granite.residual_scale", kResidualScale},
                         {"granite.attention.scale", kAttentionScale},
                         {"granite.logit_scale", kLogitDivisor}});
  Scale(model.tensors.at("output_norm.weight"), kLogitDivisor);
  for (const std::string layer : kLayers) {
    Scale(model.tensors.at(layer + "attn_q.weight"), 0.5);
    Scale(model.tensors.at(layer + "attn_output.weight"), kEmbeddingScale / kResidualScale);
    Scale(model.tensors.at(layer + "ffn_down.weight"), kEmbeddingScale / kResidualScale);
  }
  return model;
}

TestModel Granite() {
  TestModel model = DenseGranite();
  RenameArchitecture(model, "granite", "granitemoe");
  RepeatDenseBlocksAsExperts(model, "granitemoe");
  return model;
}

TestModel HuggingFaceGranite() {
  TestModel model = Granite();
  FuseGateAndUp(model);
  return GraniteToHuggingFace(
      model, {{"model_type", "granitemoe"s}, {"num_local_experts", 2}, {"num_experts_per_tok", 2}},
      {{"ffn_gate_inp", "block_sparse_moe.router.layer"},
       {"ffn_gate_up_exps", "block_sparse_moe.input_linear"},
       {"ffn_down_exps", "block_sparse_moe.output_linear"}});
}

TestModel HuggingFaceGranite4() {
  TestModel model = DenseGranite();
  for (const std::string layer : kLayers) {
    model.tensors[layer + "shared_mlp.input_linear.weight"] =
        JoinRows(model.Take(layer + "ffn_gate.weight"), model.Take(layer + "ffn_up.weight"));
    model.tensors[layer + "shared_mlp.output_linear.weight"] =
        model.Take(layer + "ffn_down.weight");
  }
  return GraniteToHuggingFace(model,
                              {{"model_type", "granitemoehybrid"s},
                               {"layer_types", std::vector(2, "attention"s)},
                               {"position_embedding_type", "rope"s},
                               {"num_local_experts", 0},
                               {"intermediate_size", 32},
                               {"shared_intermediate_size", 128}},
                              {});
}

TestModel Qwen35MoeOfSharedExperts() {
  TestModel model = ReadReference("qwen35moe");
  for (auto& [name, tensor] : model.tensors) {
    if (name.ends_with("down_exps.weight") || name.ends_with("inp_shexp.weight")) Scale(tensor, 0);
    if (name.ends_with("down_shexp.weight")) Scale(tensor, 2);  // The gate is then a half.
  }
  return model;
}

TestModel Qwen35() {
  const TestModel mixture = ReadReference("qwen35moe");
  TestModel model = {.metadata = mixture.metadata};
  model.metadata["qwen35moe.feed_forward_length"] =
      model.metadata.at("qwen35moe.expert_shared_feed_forward_length");
  std::erase_if(model.metadata,
                [](const auto& pair) { return pair.first.starts_with("qwen35moe.expert"); });
  RenameArchitecture(model, "qwen35moe", "qwen35");
  for (const auto& [name, tensor] : mixture.tensors) {
    if (absl::StrContains(name, "_exps") || absl::StrContains(name, "ffn_gate_inp")) continue;
    model.tensors[absl::StrReplaceAll(name, {{"_shexp", ""}})] = tensor;
  }
  return model;
}

TestModel Qwen3MoeOfEqualExperts() {
  TestModel model = ReadReference("qwen3moe");
  for (auto& [name, tensor] : model.tensors) {
    if (name.ends_with("_exps.weight")) tensor = Stack(std::vector(kQwenExperts, Item(tensor, 0)));
  }
  return model;
}

TestModel Qwen3() {
  TestModel model = ReadReference("qwen3moe");
  std::erase_if(model.metadata,
                [](const auto& pair) { return pair.first.starts_with("qwen3moe.expert"); });
  RenameArchitecture(model, "qwen3moe", "qwen3");
  model.metadata["qwen3.feed_forward_length"] = 64;
  for (const std::string layer : kLayers) {
    model.Take(layer + "ffn_gate_inp.weight");
    for (const char* part : {"ffn_gate", "ffn_up", "ffn_down"}) {
      model.tensors[layer + part + ".weight"] = Item(model.Take(layer + part + "_exps.weight"), 0);
    }
  }
  return model;
}

TestModel HuggingFaceQwen3() {
  return QwenToHuggingFace(Qwen3(), {{"model_type", "qwen3"s}, {"intermediate_size", 64}}, {});
}

TestModel Qwen3VlMoe() {
  TestModel model = ReadReference("qwen3moe");
  RenameArchitecture(model, "qwen3moe", "qwen3vlmoe");
  model.metadata["qwen3vlmoe.rope.dimension_sections"] = std::vector<int64_t>{12, 10, 10, 0};
  model.metadata["qwen3vlmoe.n_deepstack_layers"] = 3;
  return model;
}

TestModel Qwen3Next(bool is_old) {
  TestModel model = Qwen35MoeOfGroupedHeads();
  model.metadata.erase("qwen35moe.rope.dimension_sections");
  RenameArchitecture(model, "qwen35moe", "qwen3next");
  for (const std::string layer : {"blk.0.", "blk.1.", "blk.2."}) {
    const auto join = [&](const char* first, const char* second) {
      return JoinRows(model.Take(layer + first), model.Take(layer + second));
    };
    model.tensors[layer + "ssm_ba.weight"] =
        TakeUnits(join("ssm_beta.weight", "ssm_alpha.weight"), 2, {0, 2, 1, 3});
    if (!is_old) continue;
    model.tensors[layer + "ssm_in.weight"] =
        TakeUnits(join("attn_qkv.weight", "attn_gate.weight"), kDeltaDim,
                  {0, 2, 4, 5, 8, 9, 1, 3, 6, 7, 10, 11});
  }
  return model;
}

TestModel OllamaQwen35Moe(bool reorders_heads) {
  const TestModel usual = reorders_heads ? ReadReference("qwen35moe") : Qwen35MoeOfGroupedHeads();
  TestModel model = {.metadata = usual.metadata};
  for (const auto& [name, tensor] : usual.tensors) {
    model.tensors[absl::StrReplaceAll(
        name, {{"ssm_dt.bias", "ssm_dt"}, {"blk.4.", "mtp.layers.0."}})] = tensor;
  }
  model.tensors["v.blk.0.attn_q.weight"] = usual.tensors.at("output_norm.weight");
  Metadata::Values& keys = model.metadata;
  const int64_t kv_heads = std::get<int64_t>(keys.at("qwen35moe.attention.head_count_kv"));
  keys.erase("qwen35moe.nextn_predict_layers");
  keys.erase("qwen35moe.attention.recurrent_layers");
  keys["qwen35moe.block_count"] = 4;
  keys["qwen35moe.attention.head_count_kv"] = std::vector<int64_t>{0, 0, 0, kv_heads};
  keys.insert({{"qwen35moe.ssm.v_head_reordered", reorders_heads},
               {"qwen35moe.rope.mrope_interleaved", true},
               {"qwen35moe.norm_top_k_prob", true},
               {"qwen35moe.image_token_id", 7},
               {"qwen35moe.vision.block_count", 1}});
  return model;
}

TestModel LlamaWithBiases(float bias) {
  TestModel model = ReadReference("llama");
  for (const std::string layer : kLayers) {
    for (const char* name : {"attn_q", "attn_k", "attn_v"}) {
      std::vector<float> values(model.tensors.at(layer + name + ".weight").shape[0]);
      for (size_t i = 0; i < values.size(); ++i) values[i] = bias * static_cast<float>(i % 7);
      model.tensors[layer + name + ".bias"] = {
          WeightType::kF32,
          {std::ssize(values)},
          {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}};
    }
  }
  return model;
}

TestModel LlamaWithExperts() {
  TestModel model = ReadReference("llama");
  RepeatDenseBlocksAsExperts(model, "llama");
  return model;
}

TestModel UnevenQwen3Moe() {
  TestModel model = ReadReference("qwen3moe");
  model.metadata["qwen3moe.attention.head_count"] = std::vector<int64_t>{8, 16};
  model.metadata["qwen3moe.expert_feed_forward_length"] = std::vector<int64_t>{64, 128};
  model.metadata["qwen3moe.expert_used_count"] = std::vector<int64_t>{2, 2};
  const auto tensor = [&](const std::string& name) -> TestTensor& {
    return model.tensors.at("blk.1." + name + ".weight");
  };
  const std::vector<int> heads = {0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};
  tensor("attn_q") = TakeUnits(tensor("attn_q"), kHeadWidth, heads);
  tensor("attn_output") = TakeColumnUnits(tensor("attn_output"), kHeadWidth, heads);
  for (const std::string name : {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"}) {
    const auto take = name == "ffn_down_exps" ? TakeColumnUnits : TakeUnits;
    std::vector<TestTensor> experts(kQwenExperts);
    for (int i = 0; i < kQwenExperts; ++i) experts[i] = take(Item(tensor(name), i), 64, {0, 0});
    tensor(name) = Stack(experts);
  }
  for (const char* name : {"attn_output", "ffn_down_exps"}) Scale(tensor(name), 0.5);
  return model;
}

TestModel Qwen2(float bias) {
  TestModel model = LlamaWithBiases(bias);
  UnpermuteHeads(model);
  RenameArchitecture(model, "llama", "qwen2");
  return model;
}

TestModel HuggingFaceQwen2(float bias) {
  return LlamaToHuggingFace(LlamaWithBiases(bias),
                            {{"model_type", "qwen2"s}, {"rms_norm_eps", 1e-5}}, {});
}

TestModel GlmThatEqualsQwen2(float bias) {
  TestModel model = Qwen2(bias);
  RenameArchitecture(model, "qwen2", "glm4moe");
  model.metadata["glm4moe.leading_dense_block_count"] = 2;
  for (const std::string layer : kLayers) {
    model.tensors[layer + "post_attention_norm.weight"] = model.Take(layer + "ffn_norm.weight");
  }
  return model;
}

TestModel Qwen3MoeOfHalfValues(bool is_padded) {
  constexpr int kHalf = kHeadWidth / 2;
  TestModel model = ReadReference("qwen3moe");
  if (!is_padded) model.metadata["qwen3moe.attention.value_length"] = kHalf;
  for (const std::string layer : kLayers) {
    TestTensor& values = model.tensors.at(layer + "attn_v.weight");
    TestTensor& output = model.tensors.at(layer + "attn_output.weight");
    const size_t half_bytes = values.bytes.size() / 8;
    for (int half = 1; half < 8; half += 2) {
      values.bytes.replace(half * half_bytes, half_bytes, half_bytes, '\0');
    }
    if (is_padded) continue;
    values = TakeUnits(values, kHalf, {0, 2, 4, 6});
    output = TakeColumnUnits(output, kHalf, {0, 2, 4, 6, 8, 10, 12, 14});
  }
  return model;
}

TestModel Gemma4OfSilentExperts() {
  TestModel model = ReadReference("gemma4");
  for (auto& [name, tensor] : model.tensors) {
    if (name.ends_with("post_ffw_norm_2.weight")) Scale(tensor, 0);
    if (!name.ends_with("post_ffw_norm_1.weight")) continue;
    const std::vector<float> ones(tensor.shape[0], 1);
    tensor.bytes.assign(reinterpret_cast<const char*>(ones.data()), ones.size() * sizeof(float));
  }
  return model;
}

TestModel Glm5NextThatReusesAChoice() {
  const TestModel usual = ReadReference("glm5-next");
  TestModel model = {.metadata = usual.metadata};
  model.metadata.erase("glm5-next.nextn_predict_layers");
  model.metadata["glm5-next.attention.head_count_kv"] = std::vector<int64_t>{0, 1, 1, 0};
  model.metadata["glm5-next.attention.indexer.types"] = std::vector<int64_t>{1, 1, 0, 1};
  for (auto [name, tensor] : usual.tensors) {
    if (name.starts_with("blk.3.")) continue;
    if (name.starts_with("blk.1.")) {
      if (!absl::StrContains(name, "indexer")) model.tensors["blk.2." + name.substr(6)] = tensor;
      if (absl::StrContains(name, "attn_output") || absl::StrContains(name, "ffn_down")) {
        Scale(tensor, 0);
      }
      // The diagonal of the matrix that mixes the streams, which thus becomes the identity.
      constexpr float kLarge = 40;
      for (size_t i = 8; name.ends_with("_base.weight") && i < 24; i += 5) {
        tensor.bytes.replace(i * sizeof(float), sizeof(float),
                             reinterpret_cast<const char*>(&kLarge), sizeof(float));
      }
    }
    if (absl::StrContains(name, "conv1d")) tensor.shape.erase(tensor.shape.begin());
    model.tensors[absl::StrReplaceAll(name, {{"blk.2.", "blk.3."}})] = tensor;
  }
  return model;
}

TestModel EarlyGlm5Next() {
  TestModel model = ReadReference("glm5-next");
  RenameArchitecture(model, "glm5-next", "glm5next");
  model.metadata.erase("glm5next.attention.indexer.types");
  model.metadata.erase("glm5next.attention.indexer.kpool_select_tail");
  model.metadata["glm5next.expert_shared_feed_forward_length"] = 32;
  return model;
}

TestModel DenseGemma4() {
  TestModel model = ReadReference("gemma4");
  std::erase_if(model.metadata,
                [](const auto& pair) { return pair.first.starts_with("gemma4.expert"); });
  for (const char* part : {"_exps", "gate_inp", "norm_1", "norm_2"}) {
    std::erase_if(model.tensors,
                  [&](const auto& tensor) { return absl::StrContains(tensor.first, part); });
  }
  return model;
}

}  // namespace yoke::testing

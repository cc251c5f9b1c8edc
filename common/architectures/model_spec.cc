#include "common/architectures/model_spec.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "common/architectures/model_reader.h"
#include "common/architectures/rope.h"
#include "common/op_limits.h"

namespace yoke {
namespace {

// Far beyond any real model, and small enough that no product of them overflows.
constexpr int kMaxLayers = 1024;
constexpr int kMaxHeads = 1024;
constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxVocabulary = 1 << 21;
constexpr int kMaxContext = 1 << 25;

int ReadWidth(ModelReader& reader, std::string_view key) {
  const int width = reader.Count(key, kMaxWidth);
  reader.Require(width % kGroupWeights == 0, "%s is %d, but must be a multiple of %d",
                 reader.Key(key), width, kGroupWeights);
  return width;
}

// Many GGUF files leave the vocabulary's size to the embedding.
int ReadVocabulary(ModelReader& reader) {
  const Tensor* embedding = reader.Find(reader.naming().tensors->embedding);
  const int64_t rows = embedding != nullptr && !embedding->shape.empty() ? embedding->shape[0] : 1;
  return reader.Count(reader.naming().settings->vocabulary, kMaxVocabulary,
                      static_cast<int>(std::min<int64_t>(rows, kMaxVocabulary + 1)));
}

void ReadHeads(ModelReader& reader, ModelSpec& model) {
  const SettingNames& keys = *reader.naming().settings;
  model.heads = reader.Count(keys.heads, kMaxHeads);
  model.kv_heads = reader.Count(keys.kv_heads, kMaxHeads, model.heads);
  reader.Require(model.heads % model.kv_heads == 0, "%d heads cannot share %d KV heads evenly",
                 model.heads, model.kv_heads);
  const int usual = reader.naming().dialect->default_head_width;
  model.head_width =
      reader.Count(keys.head_width, kMaxWidth, usual != 0 ? usual : model.hidden / model.heads);
  reader.Require(std::ranges::count(kHeadWidths, model.head_width) != 0,
                 "the heads are %d wide, but Yoke supports %s", model.head_width,
                 absl::StrJoin(kHeadWidths, " and "));
}

void ReadFeedForward(ModelReader& reader, ModelSpec& model) {
  const Naming& naming = reader.naming();
  const ExpertNames* names = naming.dialect->experts;
  if (names == nullptr) {
    model.dense_width = ReadWidth(reader, naming.settings->dense_width);
    return;
  }
  model.experts = reader.Count(
      reader.Has(names->other_count_key) ? names->other_count_key : names->count_key, kMaxExperts);
  model.experts_per_row =
      reader.Count(naming.settings->experts_per_row, std::min(model.experts, kMaxExpertsPerRow));
  model.expert_width = ReadWidth(reader, names->width_key);
  const std::string_view flag = naming.dialect->normalised_routing_key;
  reader.Require(flag.empty() || reader.Flag(flag, false),
                 "%s is not set, but Yoke always scales the chosen experts' weights to sum to 1",
                 reader.Key(flag));
}

void ReadScales(ModelReader& reader, ModelSpec& model) {
  const SettingNames& keys = *reader.naming().settings;
  model.norm_epsilon = static_cast<float>(reader.Positive(keys.norm_epsilon));
  model.attention_scale = 1 / std::sqrt(static_cast<float>(model.head_width));
  if (!reader.naming().architecture->multipliers) return;
  model.attention_scale = static_cast<float>(
      reader.Positive(keys.attention_scale, reader.gguf() ? model.attention_scale : 1));
  model.embedding_scale = static_cast<float>(reader.Positive(keys.embedding_scale, 1));
  model.residual_scale = static_cast<float>(reader.Positive(keys.residual_scale, 1));
  model.logit_scale = static_cast<float>(1 / reader.Positive(keys.logit_divisor, 1));
}

// The Refuse functions catch settings that would change the result and leave no trace in the
// tensors.
void RefuseGgufExtras(ModelReader& reader, const ModelSpec& model) {
  const double window = reader.Number("attention.sliding_window", 0);
  reader.Require(window == 0 || window >= model.trained_context,
                 "sliding-window attention (%s is %g) is not supported",
                 reader.Key("attention.sliding_window"), window);
  reader.Require(model.experts > 0 || reader.Number("expert_count", 0) == 0,
                 "the architecture %s is not supported with experts", model.architecture);
  reader.Require(
      !reader.naming().architecture->multipliers || reader.Flag("rope.scaling.finetuned", true),
      "%s turns RoPE off, which is not supported", reader.Key("rope.scaling.finetuned"));
  reader.Require(reader.Flag("attention.causal", true), "%s is false, but Yoke runs only decoders",
                 reader.Key("attention.causal"));
}

void RefuseHuggingFaceExtras(ModelReader& reader) {
  reader.Require(!reader.Flag("use_sliding_window", false),
                 "sliding-window attention (use_sliding_window) is not supported");
  for (const std::string& type : reader.Texts("layer_types")) {
    reader.Require(type == "full_attention", "the layer type %s is not supported", Quoted(type));
  }
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    reader.Require(!reader.Flag(key, false), "%s is set, but biases are not supported", key);
  }
  const std::string activation = reader.Text("hidden_act", "silu");
  reader.Require(activation == "silu" || activation == "swish",
                 "the activation %s is not supported, only \"silu\"", Quoted(activation));
}

void ReadSettings(ModelReader& reader, ModelSpec& model) {
  const SettingNames& keys = *reader.naming().settings;
  model.architecture = reader.naming().architecture->gguf.name;
  model.layers.resize(reader.Count(keys.layers, kMaxLayers));
  model.trained_context = reader.Count(keys.context, kMaxContext);
  model.vocabulary = ReadVocabulary(reader);
  model.hidden = ReadWidth(reader, keys.hidden);
  ReadHeads(reader, model);
  ReadFeedForward(reader, model);
  ReadScales(reader, model);
  if (reader.gguf()) {
    RefuseGgufExtras(reader, model);
  } else {
    RefuseHuggingFaceExtras(reader);
  }
  model.rope_frequencies = ReadRopeFrequencies(reader, model.head_width);
  model.rope_adjacent_pairs = reader.naming().dialect->rope_adjacent_pairs;
}

// The common start of some tensors' names.
struct Prefix {
  std::string text;

  std::string operator()(std::string_view name) const { return text + std::string(name); }
  Prefix Numbered(std::string_view name, size_t number) const {
    return {(*this)(name) + std::to_string(number) + "."};
  }
};

AttentionSpec ReadAttention(ModelReader& reader, const ModelSpec& model, const Prefix& layer) {
  const TensorNames& names = *reader.naming().tensors;
  const int queries = model.heads * model.head_width;
  const int keys = model.kv_heads * model.head_width;
  AttentionSpec attention{.norm = reader.Vector(layer(names.attention_norm), model.hidden)};
  if (reader.Find(layer(names.fused_qkv)) != nullptr) {
    const Window fused = reader.Matrix(layer(names.fused_qkv), queries + 2 * keys, model.hidden);
    attention.query = fused.CutRows({0, queries});
    attention.key = fused.CutRows({queries, queries + keys});
    attention.value = fused.CutRows({queries + keys, queries + 2 * keys});
  } else {
    attention.query = reader.Matrix(layer(names.query), queries, model.hidden);
    attention.key = reader.Matrix(layer(names.key), keys, model.hidden);
    attention.value = reader.Matrix(layer(names.value), keys, model.hidden);
  }
  attention.output = reader.Matrix(layer(names.output), model.hidden, queries);
  if (reader.naming().architecture->head_norms) {
    attention.query_norm = reader.Vector(layer(names.query_norm), model.head_width);
    attention.key_norm = reader.Vector(layer(names.key_norm), model.head_width);
  }
  return attention;
}

std::vector<GatedSpec> ReadSeparateExperts(ModelReader& reader, const ModelSpec& model,
                                           const Prefix& layer) {
  const ExpertNames& names = *reader.naming().dialect->experts;
  const auto types = [](const GatedSpec& expert) {
    return std::tuple(expert.gate.type, expert.up.type, expert.down.type);
  };
  std::vector<GatedSpec> experts(model.experts);
  for (size_t i = 0; i < experts.size(); ++i) {
    const Prefix expert = layer.Numbered(names.each, i);
    experts[i] = {reader.Matrix(expert(names.each_gate), model.expert_width, model.hidden),
                  reader.Matrix(expert(names.each_up), model.expert_width, model.hidden),
                  reader.Matrix(expert(names.each_down), model.hidden, model.expert_width)};
    reader.Require(types(experts[i]) == types(experts[0]),
                   "the tensors %s* differ in type from the layer's first expert", expert.text);
  }
  return experts;
}

std::vector<GatedSpec> ReadExperts(ModelReader& reader, const ModelSpec& model,
                                   const Prefix& layer) {
  const ExpertNames& names = *reader.naming().dialect->experts;
  const bool has_fused = reader.Find(layer(names.fused_gate_up)) != nullptr;
  if (!has_fused && !names.each.empty()) return ReadSeparateExperts(reader, model, layer);

  const bool fused = has_fused || names.gate.empty();
  const int width = model.expert_width;
  const int stride = fused ? 2 * width : width;
  const auto stack = [&](std::string_view name) {
    return reader.Stack(layer(fused ? names.fused_gate_up : name), model.experts, stride,
                        model.hidden);
  };
  const Window gates = stack(names.gate);
  const Window ups = stack(names.up);
  const Window downs = reader.Stack(layer(names.down), model.experts, model.hidden, width);
  std::vector<GatedSpec> experts(model.experts);
  for (int i = 0; i < model.experts; ++i) {
    const Interval rows = Interval{i, i + 1} * stride;
    experts[i] = {gates.CutRows({rows.begin, rows.begin + width}),
                  ups.CutRows({rows.end - width, rows.end}),
                  downs.CutRows(Interval{i, i + 1} * model.hidden)};
  }
  return experts;
}

LayerSpec ReadLayer(ModelReader& reader, const ModelSpec& model, const Prefix& layer) {
  const TensorNames& names = *reader.naming().tensors;
  LayerSpec spec{.attention = ReadAttention(reader, model, layer),
                 .feed_forward_norm = reader.Vector(layer(names.feed_forward_norm), model.hidden)};
  if (const ExpertNames* experts = reader.naming().dialect->experts) {
    spec.router = reader.Matrix(layer(experts->router), model.experts, model.hidden);
    spec.experts = ReadExperts(reader, model, layer);
  } else {
    spec.dense = {reader.Matrix(layer(names.gate), model.dense_width, model.hidden),
                  reader.Matrix(layer(names.up), model.dense_width, model.hidden),
                  reader.Matrix(layer(names.down), model.hidden, model.dense_width)};
  }
  return spec;
}

void ReadTensors(ModelReader& reader, ModelSpec& model) {
  const TensorNames& names = *reader.naming().tensors;
  model.embedding = reader.Matrix(names.embedding, model.vocabulary, model.hidden);
  for (size_t i = 0; i < model.layers.size() && reader.status().ok(); ++i) {
    model.layers[i] = ReadLayer(reader, model, Prefix().Numbered(names.layer, i));
  }
  model.final_norm = reader.Vector(names.final_norm, model.hidden);
  const bool may_be_tied = reader.gguf() || reader.Flag("tie_word_embeddings", false);
  if (!may_be_tied || reader.Find(names.head) != nullptr) {
    model.head = reader.Matrix(names.head, model.vocabulary, model.hidden);
  }
  reader.RequireAllTensorsRead();
}

}  // namespace

absl::StatusOr<ModelSpec> DescribeModel(std::shared_ptr<const ModelFiles> files) {
  ASSIGN_OR_RETURN(const Naming naming, InFile(files->path, FindNaming(*files)));
  ModelReader reader(*files, naming);
  ModelSpec model{.files = std::move(files)};
  ReadSettings(reader, model);
  if (reader.status().ok()) ReadTensors(reader, model);
  RETURN_IF_ERROR(InFile(model.files->path, reader.status()));
  return model;
}

absl::StatusOr<ModelSpec> OpenModel(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(ModelFiles files, OpenModelFiles(path));
  return DescribeModel(std::make_shared<const ModelFiles>(std::move(files)));
}

}  // namespace yoke

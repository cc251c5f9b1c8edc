#include "common/architectures/model_spec.h"

#include <tuple>

#include "common/architectures/model_reader.h"
#include "common/architectures/settings.h"

namespace yoke {
namespace {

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

#include "common/architectures/model_spec.h"

#include <algorithm>

#include "common/architectures/model_reader.h"
#include "common/architectures/settings.h"
#include "common/architectures/usual_blocks.h"

namespace yoke {
namespace {

GatedSpec ReadDense(ModelReader& reader, const ModelSpec& model, const Prefix& layer) {
  const int width = model.dense_width;
  if (const FusedDenseNames* fused = reader.naming().dialect->fused_dense) {
    const Window both = reader.Matrix(layer(fused->gate_up), 2 * width, model.hidden);
    return {both.CutRows({0, width}), both.CutRows({width, 2 * width}),
            reader.Matrix(layer(fused->down), model.hidden, width)};
  }
  const TensorNames& names = *reader.naming().tensors;
  return {reader.Matrix(layer(names.gate), width, model.hidden),
          reader.Matrix(layer(names.up), width, model.hidden),
          reader.Matrix(layer(names.down), model.hidden, width)};
}

void ReadPlainLayer(ModelReader& reader, ModelSpec& model, int index, const Prefix& layer) {
  const TensorNames& names = *reader.naming().tensors;
  LayerSpec& spec = model.layers[index];
  spec.attention = ReadAttention(reader, model, layer);
  spec.attention.norm = reader.Vector(layer(names.attention_norm), model.hidden);
  spec.feed_forward_norm = reader.Vector(layer(names.feed_forward_norm), model.hidden);
  if (model.experts > 0) return ReadExperts(reader, model, layer, spec);
  spec.dense = ReadDense(reader, model, layer);
}

void ReadPlainEnd(ModelReader& reader, ModelSpec& model) {
  model.final_norm = reader.Vector(reader.naming().tensors->final_norm, model.hidden);
}

// The blocks after the last layer predict further tokens. Each is a layer with a few more tensors.
void IgnoreDraftingBlocks(ModelReader& reader, const ModelSpec& model) {
  static constexpr std::string_view kOwnNames[] = {
      "eh_proj",          "enorm",        "hnorm",        "embed_tokens", "shared_head_head",
      "shared_head_norm", "hc_head_norm", "hc_head_down", "hc_head_up"};
  const std::string_view layer = reader.naming().tensors->layer;
  for (int i = 0; i < model.drafting_blocks; ++i) {
    const Prefix block = Prefix().Numbered(layer, model.layers.size() + i);
    for (const std::string_view name : kOwnNames) {
      reader.Ignore(block("nextn.") + std::string(name) + ".weight");
    }
    for (const auto& [name, tensor] : model.files->tensors) {
      if (!reader.WasRead(tensor) || !name.starts_with(layer)) continue;
      reader.Ignore(block(name.substr(name.find('.', layer.size()) + 1)));
    }
  }
}

void ReadTensors(ModelReader& reader, ModelSpec& model) {
  const TensorNames& names = *reader.naming().tensors;
  const CustomLayers* custom = reader.naming().architecture->custom;
  model.embedding = reader.Matrix(names.embedding, model.vocabulary, model.hidden);
  for (int i = 0; i < std::ssize(model.layers) && reader.status().ok(); ++i) {
    (custom != nullptr ? custom->read_layer : ReadPlainLayer)(reader, model, i,
                                                              Prefix().Numbered(names.layer, i));
  }
  (custom != nullptr && custom->read_end != nullptr ? custom->read_end : ReadPlainEnd)(reader,
                                                                                       model);
  const bool may_be_tied = reader.gguf() || reader.Flag("tie_word_embeddings", false);
  if (!may_be_tied || reader.Find(names.head) != nullptr) {
    model.head = reader.Matrix(names.head, model.vocabulary, model.hidden);
  }
  IgnoreDraftingBlocks(reader, model);
  reader.RequireAllTensorsRead();
}

}  // namespace

bool ModelSpec::HasState() const {
  return std::ranges::any_of(layers, [](const LayerSpec& layer) {
    return layer.mixer != MixerKind::kAttention || layer.attention.index.ratio > 0;
  });
}

absl::StatusOr<ModelSpec> DescribeModel(std::shared_ptr<const ModelFiles> files) {
  ASSIGN_OR_RETURN(const Naming naming, InFile(files->path, FindNaming(*files)));
  ModelReader reader(*files, naming);
  ModelSpec model{.files = std::move(files)};
  ReadSettings(reader, model);
  if (reader.status().ok()) ReadTensors(reader, model);
  RETURN_IF_ERROR(InFile(model.files->path, reader.status()));
  model.unknown_settings = reader.UnknownSettings();
  return model;
}

absl::StatusOr<ModelSpec> OpenModel(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(ModelFiles files, OpenModelFiles(path));
  return DescribeModel(std::make_shared<const ModelFiles>(std::move(files)));
}

}  // namespace yoke

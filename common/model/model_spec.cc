#include "common/model/model_spec.h"

#include <algorithm>

#include "common/files/config.h"
#include "common/model/decoder.h"
#include "common/model/family.h"

namespace yoke {
namespace {

// Far beyond any real model, and small enough that no product of them overflows.
constexpr int kMaxLayers = 1024;
constexpr int kMaxVocabulary = 1 << 21;

// These come first, since a model of another kind may also have sizes that Yoke would refuse.
void RefuseOtherHuggingFaceLayers(ModelReader& file) {
  // Qwen's files state a window even where their flag turns it off.
  const double context = file.Number("context_length", 0);
  file.Require(!file.Flag("use_sliding_window", file.Number("sliding_window", context) < context),
               "sliding-window attention (sliding_window) is not supported");
  for (const std::string& type : file.Texts("layer_types")) {
    file.Require(type == "full_attention" || type == "attention",
                 "the layer type %s (layer_types) is not supported", Quoted(type));
  }
  const std::string activation = file.Text("hidden_act", "silu");
  file.Require(activation == "silu" || activation == "swish",
               "the activation %s (hidden_act) is not supported, only \"silu\"",
               Quoted(activation));
}

// Some files announce drafting blocks that their count of blocks leaves out, and others count
// blocks whose tensors they leave out.
void ReadLayerCount(ModelReader& file, ModelSpec& model) {
  const int blocks = file.Count("block_count", kMaxLayers);
  const int drafting = file.gguf() ? file.Within("nextn_predict_layers", 0, blocks - 1, 0) : 0;
  const std::string first = file.LayerPrefix(blocks - drafting);
  const bool is_layer =
      file.Find(first + "nextn.eh_proj.weight") == nullptr && file.HasTensors(first);
  model.drafting_blocks = is_layer ? 0 : drafting;
  model.layers.resize(blocks - model.drafting_blocks);
}

void ReadSettings(ModelReader& file, ModelSpec& model) {
  if (!file.gguf()) RefuseOtherHuggingFaceLayers(file);
  ReadLayerCount(file, model);
  const int context = file.Count("context_length", kMaxModelContext);
  // Many GGUF files leave the vocabulary's size to the embedding.
  model.vocabulary =
      file.Count("vocab_size", kMaxVocabulary, file.RowsOf(file.Local("token_embd.weight")));
  model.hidden = file.Width("embedding_length");
  model.norm_epsilon = static_cast<float>(file.Positive("attention.layer_norm_rms_epsilon"));
  if (model.family->has_rope) model.rope = ReadRope(file, file.HeadDim(model.hidden));
  model.trained_context =
      static_cast<int>(std::clamp<double>(model.rope.context, context, kMaxModelContext));
  if (model.family->read_settings != nullptr) model.family->read_settings(file, model);
  if (model.streams == 1) file.RefuseOtherThan("embedding_length_out", model.hidden);
}

// The blocks after the last layer predict further tokens. Each is a layer with a few more tensors.
void IgnoreDraftingBlocks(ModelReader& file, const ModelSpec& model) {
  constexpr std::string_view kLayer = "blk.";
  for (int i = 0; i < model.drafting_blocks; ++i) {
    const std::string block = file.LayerPrefix(model.layers.size() + i);
    for (const char* name : {"eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head_head",
                             "shared_head_norm", "hc_head_norm", "hc_head_down", "hc_head_up"}) {
      file.Ignore(block + "nextn." + name + ".weight");
    }
    for (const auto& [name, tensor] : model.files->tensors) {
      if (!file.WasRead(tensor) || !name.starts_with(kLayer)) continue;
      file.Ignore(block + name.substr(name.find('.', kLayer.size()) + 1));
    }
  }
}

// Ollama's files bundle encoders and an MTP head in a layout of their own, which text does not
// need.
void IgnoreBundledTensors(ModelReader& file, const ModelSpec& model) {
  for (const auto& [name, tensor] : model.files->tensors) {
    const std::string_view first = std::string_view(name).substr(0, name.find('.'));
    if (first == "v" || first == "a" || first == "mm" || first == "mtp") file.Ignore(name);
  }
}

void ReadBlocks(ModelReader& file, ModelSpec& model) {
  const auto layers = static_cast<int>(model.layers.size());
  const LayerReader top = {file, model, layers, false, ""};
  model.embedding = top.Matrix("token_embd.weight", model.vocabulary, model.hidden);
  for (int index = 0; index < layers; ++index) {
    const Layer& layer = model.layers[index] = model.family->read_layer({file, model, index});
    model.experts = std::max(model.experts, layer.ffn.expert_count());
    model.experts_per_row = std::max(model.experts_per_row, layer.ffn.rule.top_k);
  }
  file.Require(model.experts > 0 || file.Number("expert_count", 0) == 0,
               "%s asks for experts, but Yoke finds none in this %s model",
               file.Key("expert_count"), model.architecture);
  model.output = model.family->read_output({file, model, layers});
  const bool may_be_tied = file.gguf() || file.Flag("tie_word_embeddings", false);
  model.head = may_be_tied && !top.Has("output.weight")
                   ? model.embedding
                   : top.Matrix("output.weight", model.vocabulary, model.hidden);
  IgnoreDraftingBlocks(file, model);
  if (file.gguf()) IgnoreBundledTensors(file, model);
}

ModelSpec Read(ModelReader& file, std::shared_ptr<const ModelFiles> files, const Family& family) {
  ModelSpec model = {.files = std::move(files),
                     .family = &family,
                     .architecture = std::string(family.architecture)};
  ReadSettings(file, model);
  if (file.settings_status().ok()) ReadBlocks(file, model);
  file.RefuseUnsupportedSettings();
  file.RequireAllTensorsRead();
  model.unknown_settings = file.UnknownSettings();
  return model;
}

}  // namespace

void ModelSpec::Carry(std::string_view name, int width) {
  carried[name] = std::exchange(carried_width, carried_width + RoundUp(width, 4));
}

op::Rows ModelSpec::Carried(std::string_view name) const {
  if (!carried.contains(name)) return {};
  return {op::Buffer::kCarried, carried_width, 0, carried.at(name)};
}

Residual OutputNorm(const LayerReader& end) {
  return end.is_draft ? end.model.output : PreNorm(end.Under(""), "output_norm.weight");
}

absl::StatusOr<ModelSpec> DescribeModel(std::shared_ptr<const ModelFiles> files) {
  ASSIGN_OR_RETURN(const Family* family, InFile(files->path, FindFamily(*files)));
  ModelReader file(*files, *files, *family);
  ModelSpec model = Read(file, std::move(files), *family);
  RETURN_IF_ERROR(InFile(model.files->path, file.status()));
  for (const Layer& layer : model.layers) {
    model.has_state = model.has_state || MeasureLayer(model, layer).state_bytes > 0;
  }
  return model;
}

absl::StatusOr<ModelSpec> OpenModel(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(ModelFiles files, OpenModelFiles(path));
  return DescribeModel(std::make_shared<const ModelFiles>(std::move(files)));
}

absl::Status CheckConfig(const std::filesystem::path& path) {
  const auto files = std::make_shared<ModelFiles>();
  files->format = ModelFormat::kHuggingFace;
  ASSIGN_OR_RETURN(files->metadata, ReadConfig(path));
  ASSIGN_OR_RETURN(const Family* family, FindFamily(*files));
  ModelReader file(*files, *files, *family);
  Read(file, files, *family);
  return file.settings_status();
}

}  // namespace yoke

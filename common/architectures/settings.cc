#include "common/architectures/settings.h"

#include <algorithm>
#include <cmath>

#include "common/architectures/rope.h"
#include "common/files/config.h"
#include "common/op_limits.h"

namespace yoke {
namespace {

// Far beyond any real model, and small enough that no product of them overflows.
constexpr int kMaxLayers = 1024;
constexpr int kMaxVocabulary = 1 << 21;
constexpr int kMaxContext = 1 << 25;

bool IsCustom(const ModelReader& reader) { return reader.naming().architecture->custom != nullptr; }

// For a setting that may be absent or 0, both of which mean the usual.
void RefuseOtherThan(ModelReader& reader, std::string_view key, double usual) {
  const double given = reader.Number(key, 0);
  reader.Require(given == 0 || std::abs(given - usual) <= 1e-6 * usual,
                 "%s is %g, but Yoke supports only %g", reader.Key(key), given, usual);
}

// Many GGUF files leave the vocabulary's size to the embedding.
int ReadVocabulary(ModelReader& reader) {
  return reader.Count(reader.naming().settings->vocabulary, kMaxVocabulary,
                      reader.RowsOf(reader.naming().tensors->embedding));
}

// Some files announce drafting blocks that their count of blocks leaves out, and others count
// blocks whose tensors they leave out.
void ReadLayerCount(ModelReader& reader, ModelSpec& model) {
  const int blocks = reader.Count(reader.naming().settings->layers, kMaxLayers);
  const int drafting = reader.gguf() ? reader.Within("nextn_predict_layers", 0, blocks - 1, 0) : 0;
  const Prefix first = Prefix().Numbered(reader.naming().tensors->layer, blocks - drafting);
  const bool is_layer =
      reader.Find(first("nextn.eh_proj.weight")) == nullptr && reader.HasTensors(first);
  model.drafting_blocks = is_layer ? 0 : drafting;
  model.layers.resize(blocks - model.drafting_blocks);
}

void ReadHeads(ModelReader& reader, ModelSpec& model) {
  const SettingNames& keys = *reader.naming().settings;
  model.heads = reader.Count(keys.heads, kMaxHeads);
  model.kv_heads = reader.Count(keys.kv_heads, kMaxHeads, model.heads);
  reader.Require(model.heads % model.kv_heads == 0, "%d heads cannot share %d KV heads evenly",
                 model.heads, model.kv_heads);
  const int usual = reader.naming().dialect->default_head_width;
  model.head_width = reader.HeadWidth(
      keys.head_width, IsCustom(reader) ? std::span<const int>(kGatheredWidths) : kHeadWidths,
      usual != 0 ? usual : model.hidden / model.heads);
  if (reader.gguf()) {
    reader.Within("attention.value_length", model.head_width, model.head_width, model.head_width);
  }
}

void ReadFeedForward(ModelReader& reader, ModelSpec& model) {
  const Naming& naming = reader.naming();
  const ExpertNames* names = naming.dialect->experts;
  if (names == nullptr) {
    const FusedDenseNames* fused = naming.dialect->fused_dense;
    model.dense_width =
        reader.Width(fused != nullptr ? fused->width_key : naming.settings->dense_width);
    return;
  }
  const bool has_other_key = reader.Has(names->other_count_key);
  model.experts =
      reader.Count(has_other_key ? names->other_count_key : names->count_key, kMaxExperts);
  if (has_other_key) RefuseOtherThan(reader, names->count_key, model.experts);
  model.experts_per_row =
      reader.Count(naming.settings->experts_per_row, std::min(model.experts, kMaxExpertsPerRow));
  model.expert_width = reader.Width(names->width_key);
  const std::string_view flag = naming.dialect->normalised_routing_key;
  reader.Require(flag.empty() || reader.Flag(flag, false),
                 "%s is not set, but Yoke always scales the chosen experts' weights to sum to 1",
                 reader.Key(flag));
}

void ReadScales(ModelReader& reader, ModelSpec& model) {
  const SettingNames& keys = *reader.naming().settings;
  model.norm_epsilon = static_cast<float>(reader.Positive(keys.norm_epsilon));
  model.attention_scale = 1 / std::sqrt(static_cast<float>(model.head_width));
  if (!reader.naming().architecture->multipliers) {
    return RefuseOtherThan(reader, keys.attention_scale, model.attention_scale);
  }
  model.attention_scale = static_cast<float>(
      reader.Positive(keys.attention_scale, reader.gguf() ? model.attention_scale : 1));
  model.embedding_scale = static_cast<float>(reader.Positive(keys.embedding_scale, 1));
  model.residual_scale = static_cast<float>(reader.Positive(keys.residual_scale, 1));
  model.logit_scale = static_cast<float>(1 / reader.Positive(keys.logit_divisor, 1));
}

void ReadRope(ModelReader& reader, ModelSpec& model) {
  constexpr const char* kTurnedKey = "rope.dimension_count";
  const int width = model.head_width;
  const int turned = reader.gguf() ? reader.Within(kTurnedKey, 2, width, width) : width;
  reader.Require(turned == width || IsCustom(reader),
                 "%s is %d, but RoPE must turn all %d values of a head", reader.Key(kTurnedKey),
                 turned, width);
  reader.Require(turned % 2 == 0, "%s is %d, but must be even", reader.Key(kTurnedKey), turned);
  const ScaledRope scaled = ReadScaledRope(reader, turned, ReadRopeBase(reader));
  model.rope = scaled.rope;
  model.rope_adjacent_pairs = reader.naming().dialect->rope_adjacent_pairs;
  model.trained_context =
      static_cast<int>(std::clamp<double>(scaled.context, model.trained_context, kMaxContext));
}

// The Refuse functions catch settings that would change the result and leave no trace in the
// tensors.
void RefuseOtherRouting(ModelReader& reader, const ModelSpec& model) {
  RefuseOtherThan(reader, "expert_gating_func",
                  static_cast<int>(reader.naming().architecture->gating));
  RefuseOtherThan(reader, "expert_weights_scale", model.experts_scale);
  reader.Require(reader.Flag("expert_weights_norm", true), "%s is false, which is not supported",
                 reader.Key("expert_weights_norm"));
}

void RefuseGgufExtras(ModelReader& reader, const ModelSpec& model) {
  if (model.experts > 0) RefuseOtherRouting(reader, model);
  const double window = reader.Number("attention.sliding_window", 0);
  reader.Require(window == model.compressed.window || window >= model.trained_context,
                 "sliding-window attention (%s is %g) is not supported",
                 reader.Key("attention.sliding_window"), window);
  reader.Require(model.experts > 0 || reader.Number("expert_count", 0) == 0,
                 "the architecture %s is not supported with experts", model.architecture);
  reader.Require(
      !reader.naming().architecture->multipliers || reader.Flag("rope.scaling.finetuned", true),
      "%s turns RoPE off, which is not supported", reader.Key("rope.scaling.finetuned"));
  RefuseOtherThan(reader, "attention.key_length_swa", model.head_width);
  RefuseOtherThan(reader, "attention.value_length_swa", model.head_width);
  RefuseOtherThan(reader, "rope.dimension_count_swa", model.rope.turned_values());
  if (model.streams.count == 1) RefuseOtherThan(reader, "embedding_length_out", model.hidden);
  const std::span<const int64_t> sections = reader.Integers("rope.dimension_sections");
  reader.Require(sections.size() < 4 || sections[3] == 0,
                 "%s has a fourth section, which is not supported",
                 reader.Key("rope.dimension_sections"));
}

// These come first, since a model of another kind may also have sizes that Yoke would refuse.
void RefuseOtherHuggingFaceLayers(ModelReader& reader) {
  // Qwen's files state a window even where their flag turns it off.
  const double context = reader.Number(reader.naming().settings->context, 0);
  reader.Require(
      !reader.Flag("use_sliding_window", reader.Number("sliding_window", context) < context),
      "sliding-window attention (sliding_window) is not supported");
  const std::span<const std::string> types = reader.Texts("layer_types");
  for (const std::string& type : types) {
    reader.Require(type == "full_attention" || type == "attention",
                   "the layer type %s (layer_types) is not supported", Quoted(type));
  }
  if (reader.naming().dialect->is_mamba_by_default) {
    reader.Require(!types.empty(),
                   "without layer_types all layers are \"mamba\", which is not supported");
    reader.Require(reader.Has("position_embedding_type"),
                   "without position_embedding_type there is no RoPE, which is not supported");
  }
  const std::string activation = reader.Text("hidden_act", "silu");
  reader.Require(activation == "silu" || activation == "swish",
                 "the activation %s (hidden_act) is not supported, only \"silu\"",
                 Quoted(activation));
}

}  // namespace

void ReadSettings(ModelReader& reader, ModelSpec& model) {
  const SettingNames& keys = *reader.naming().settings;
  model.architecture = reader.naming().architecture->gguf.name;
  if (!reader.gguf()) RefuseOtherHuggingFaceLayers(reader);
  ReadLayerCount(reader, model);
  model.trained_context = reader.Count(keys.context, kMaxContext);
  model.vocabulary = ReadVocabulary(reader);
  model.hidden = reader.Width(keys.hidden);
  ReadHeads(reader, model);
  ReadFeedForward(reader, model);
  ReadScales(reader, model);
  ReadRope(reader, model);
  if (IsCustom(reader)) reader.naming().architecture->custom->read_settings(reader, model);
  if (reader.gguf()) RefuseGgufExtras(reader, model);
  reader.RefuseUnsupportedSettings();
}

absl::Status CheckConfig(const std::filesystem::path& path) {
  ModelFiles files{.format = ModelFormat::kHuggingFace};
  ASSIGN_OR_RETURN(files.metadata, ReadConfig(path));
  ASSIGN_OR_RETURN(const Naming naming, FindNaming(files));
  ModelReader reader(files, naming);
  ModelSpec model;
  ReadSettings(reader, model);
  return reader.status();
}

}  // namespace yoke

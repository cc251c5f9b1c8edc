#include "common/architectures/settings.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "common/architectures/rope.h"
#include "common/files/config.h"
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

}  // namespace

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

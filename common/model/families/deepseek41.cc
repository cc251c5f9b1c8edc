// DeepSeek-V4.1: DeepSeek-V4 in which runs of layers share their compressed entries and their
// indexer's choice, with hyper-connections that lag by one block, and Engram.
#include "common/model/blocks/attention.h"
#include "common/model/blocks/compressed_attention.h"
#include "common/model/blocks/feed_forward.h"
#include "common/model/blocks/hyper_connections.h"
#include "common/model/blocks/ngram_embedding.h"
#include "common/model/family.h"

namespace yoke {
namespace {

constexpr const char* kSourcesKey = "attention.kv_source_layers";
constexpr const char* kIndexersKey = "attention.indexer.source_layers";
constexpr const char* kCandidateLayerKey = "attention.indexer.candidate_source_layer";
constexpr const char* kCandidatesKey = "attention.indexer.candidate_top_k_blocks";

void ReadSettings(ModelReader& file, ModelSpec& model) {
  ReadStreamCount(file, model);
  file.Within("embedding_length_out", model.hidden, model.residual_width(), model.hidden);
  file.Within("hash_layer_count", 0, 0, 0);
  file.Within("expert_used_count", 2, kMaxExpertsPerRow);  // A lone weight would not be normalised.
  file.Require(!file.Integers(kSourcesKey).empty(), "%s names no layer", file.Key(kSourcesKey));
  CarryLaggingWeights(model);
  CarrySharedEntries(file, model);
  if (file.Has(kCandidatesKey)) model.Carry(kCandidatesKey, file.Count(kCandidatesKey, kMaxWidth));
}

// The last of the listed layers up to this one, or -1.
int LastIn(const LayerReader& layer, const char* key) {
  int last = -1;
  for (const int64_t index : layer.LayersIn(key)) {
    if (index >= 0 && index <= layer.index) last = static_cast<int>(index);
  }
  return last;
}

op::IndexerCandidates ReadCandidates(const LayerReader& layer, const std::vector<int>& ratios) {
  ModelReader& file = layer.file;
  const int source = file.Within(kCandidateLayerKey, -1, static_cast<int>(ratios.size()) - 1, -1);
  if (source < 0 || source > layer.index) return {};
  const int count = file.Count(kCandidatesKey, kMaxWidth);
  const int block = file.Count("attention.indexer.candidate_block_size", kMaxHeads);
  file.Require(std::ranges::count(file.Integers(kIndexersKey), source) > 0 &&
                   ratios[source] == ratios[layer.index],
               "%s must name a layer with an indexer, and with the ratio of layer %d",
               file.Key(kCandidateLayerKey), layer.index);
  file.Require((count - 1) * block + 1 >= ReadIndexerShape(layer).top_k,
               "%s is %d, which leaves an indexer fewer entries than it must choose",
               file.Key(kCandidatesKey), count);
  return {count, block, layer.model.Carried(kCandidatesKey), source == layer.index};
}

CompressionOptions ReadCompression(const LayerReader& layer) {
  const std::vector<int> ratios = ReadCompressRatios(layer.file, layer.model, 1);
  const int source = LastIn(layer, kSourcesKey);
  const int indexer = LastIn(layer, kIndexersKey);
  CompressionOptions options = {.ratio = ratios[layer.index], .norms_queries = false};
  if (options.ratio == 0 && source != layer.index && indexer != layer.index) return options;
  const bool fits = options.ratio > 0 && source >= 0 && indexer >= source &&
                    ratios[source] == options.ratio && ratios[indexer] == options.ratio;
  layer.file.Require(fits, "%s and %s do not fit layer %d, whose ratio is %d",
                     layer.file.Key(kSourcesKey), layer.file.Key(kIndexersKey), layer.index,
                     options.ratio);
  options.source = source;
  options.chooses = indexer == layer.index;
  if (options.chooses) options.candidates = ReadCandidates(layer, ratios);
  return options;
}

Layer ReadLayer(const LayerReader& layer) {
  layer.file.Ignore(layer("exp_probs_b_vl.bias"));  // Only image tokens are routed by it.
  const MoeOptions moe = {.score = RouterScore::kSqrtSoftplus,
                          .choice = ExpertChoice::kByBiasedScore,
                          .routed_scale = layer.file.Positive("expert_weights_scale"),
                          .shared = SharedExpert::kPlain};
  const auto connect = [&](const char* prefix, const char* norm, bool is_ffn) {
    return LaggingHyperConnection(layer.Under(layer(prefix)), PreNorm(layer, norm).norm, is_ffn);
  };
  return {.mixer = CompressedAttention(layer, ReadCompression(layer)),
          .ffn = Clamped(layer, Moe(layer, moe)),
          .mixer_residual = connect("hc_attn_", "attn_norm.weight", false),
          .ffn_residual = connect("hc_ffn_", "ffn_norm.weight", true),
          .ngrams = ReadEngram(layer)};
}

Residual ReadOutput(const LayerReader& end) {
  return FixedBlend(kFirstStream, OutputNorm(end).norm);
}

}  // namespace

extern const Family kDeepSeek41 = {.architecture = "deepseek41",
                                   .read_settings = ReadSettings,
                                   .read_layer = ReadLayer,
                                   .read_output = ReadOutput};

}  // namespace yoke

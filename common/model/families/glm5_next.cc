// GLM-5.3-Flash: mostly Kimi delta attention and some sparse latent attention, then a dense block
// or routed experts and a shared one, on hyper-connections.
#include "common/model/blocks/attention.h"
#include "common/model/blocks/feed_forward.h"
#include "common/model/blocks/gated_delta_net.h"
#include "common/model/blocks/hyper_connections.h"
#include "common/model/blocks/latent_attention.h"
#include "common/model/family.h"

namespace yoke {
namespace {

constexpr const char* kKvHeadsKey = "attention.head_count_kv";
constexpr const char* kIndexersKey = "attention.indexer.types";

bool Attends(const LayerReader& layer) {
  return layer.is_draft || layer.file.Within(kKvHeadsKey, 0, 1, {}, layer.index) == 1;
}

bool HasIndexer(const LayerReader& layer) {
  return layer.is_draft || !layer.file.Has(kIndexersKey) ||
         layer.Listed<int64_t>(kIndexersKey) != 0;
}

void ReadSettings(ModelReader& file, ModelSpec& model) {
  ReadStreamCount(file, model);
  file.Within("rope.dimension_count", 0, 0, 0);
  file.Number("rope.freq_base", 0);  // Of no use without RoPE.
  bool has_chosen = false;
  for (int index = 0; index < std::ssize(model.layers); ++index) {
    const LayerReader layer = {file, model, index};
    if (!Attends(layer)) continue;
    has_chosen = has_chosen || HasIndexer(layer);
    file.Require(has_chosen, "%s gives layer %d no indexer, and none before it has one",
                 file.Key(kIndexersKey), index);
    if (HasIndexer(layer) || model.carried_width > 0) continue;
    model.Carry(kCarriedChoice, ReadIndexerShape(layer, ReadIndexerBlock(file)).top_k);
  }
  file.Require(has_chosen, "%s leaves the model no attention layer, which is not supported",
               file.Key(kKvHeadsKey));
}

Layer ReadLayer(const LayerReader& layer) {
  // The MTP layer has a single stream.
  const auto connect = [&](const char* prefix, const char* norm) {
    const Residual plain = PreNorm(layer, norm);
    return layer.is_draft ? plain : SinkhornHyperConnection(layer.Under(layer(prefix)), plain.norm);
  };
  return {.mixer = Attends(layer) ? LatentAttention(layer, HasIndexer(layer))
                                  : KimiDeltaAttention(layer),
          .ffn = Clamped(layer, DeepSeekMoe(layer)),
          .mixer_residual = connect("hc_attn_", "attn_norm.weight"),
          .ffn_residual = connect("hc_ffn_", "ffn_norm.weight")};
}

Residual ReadOutput(const LayerReader& end) {
  const TensorView norm = OutputNorm(end).norm;
  StreamWeights mean;
  mean.fill(1 / static_cast<float>(end.model.streams));
  return end.is_draft ? Residual{norm} : FixedBlend(mean, norm);
}

constexpr Family Named(std::string_view architecture) {
  return {.architecture = architecture,
          .read_settings = ReadSettings,
          .read_layer = ReadLayer,
          .read_output = ReadOutput,
          .has_rope = false,
          .has_draft_head = true};
}

}  // namespace

extern const Family kGlm5Next = Named("glm5-next");
extern const Family kEarlyGlm5Next = Named("glm5next");  // As a fork of llama.cpp first wrote it.

}  // namespace yoke

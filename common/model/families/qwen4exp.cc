// Qwen3.8-Flash-Next: Qwen3.5-MoE with sparse attention, hyper-connections in place of the norms,
// and n-gram embeddings.
#include "common/model/blocks/attention.h"
#include "common/model/blocks/feed_forward.h"
#include "common/model/blocks/gated_delta_net.h"
#include "common/model/blocks/hyper_connections.h"
#include "common/model/blocks/ngram_embedding.h"
#include "common/model/family.h"

namespace yoke {
namespace {

void ReadSettings(ModelReader& file, ModelSpec& model) {
  ReadMropeSections(file, model.rope);
  ReadStreamCount(file, model);
}

Mixer SparseAttention(const LayerReader& layer) {
  const std::vector<int> ratios = ReadCompressRatios(layer.file, layer.model);
  const int block = layer.is_draft ? std::ranges::max(ratios) : ratios[layer.index];
  layer.file.Require(block != 0,
                     "%s is 0 for layer %d, whose indexer needs the size of its blocks; some "
                     "converters write that wrongly, so convert the model again",
                     layer.file.Key("attention.compress_ratios"), layer.index);
  return GroupedQueryAttention(layer,
                               {.qk_norm = true, .output_gate = true, .indexer_block = block});
}

Layer ReadLayer(const LayerReader& layer) {
  // No setting says that the delta net's gate differs from Qwen3.5's.
  return {.mixer = IsRecurrent(layer) ? GatedDeltaNet(layer, OutputGate::kSigmoid)
                                      : SparseAttention(layer),
          .ffn = Moe(layer, {.shared = SharedExpert::kGated}),
          .mixer_residual = GatedHyperConnection(layer.Under(layer("hc_attn_"))),
          .ffn_residual = GatedHyperConnection(layer.Under(layer("hc_ffn_"))),
          .ngrams = ReadNgramEmbedding(layer)};
}

Residual ReadOutput(const LayerReader& end) {
  const std::string prefix = end.is_draft ? end("nextn.hc_head_") : "output_hc_";
  return GatedHyperConnection(end.Under(prefix), StreamUse::kRead);
}

}  // namespace

extern const Family kQwen4Exp = {.architecture = "qwen4exp",
                                 .read_settings = ReadSettings,
                                 .read_layer = ReadLayer,
                                 .read_output = ReadOutput,
                                 .has_draft_head = true,
                                 .takes_images = true};

}  // namespace yoke

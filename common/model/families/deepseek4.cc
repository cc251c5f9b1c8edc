// DeepSeek-V4: compressed attention, then routed experts and a shared one, on hyper-connections.
#include "common/model/blocks/attention.h"
#include "common/model/blocks/compressed_attention.h"
#include "common/model/blocks/feed_forward.h"
#include "common/model/blocks/hyper_connections.h"
#include "common/model/family.h"

namespace yoke {
namespace {

// Only at this ratio do blocks overlap, and does an indexer choose among the entries.
constexpr int kSparseRatio = 4;
constexpr const char* kRatiosKey = "attention.compress_ratios";

// An MTP block compresses nothing, so a block with a ratio is a layer.
void RefuseLostLayer(ModelReader& file, const ModelSpec& model) {
  const size_t next = model.layers.size();
  if (model.drafting_blocks == 0 || file.HasTensors(file.LayerPrefix(next))) return;
  const std::span<const int64_t> ratios = file.Integers(kRatiosKey);
  file.Require(next >= ratios.size() || ratios[next] == 0,
               "%s describes layer %d, but its tensors are missing", file.Key(kRatiosKey), next);
}

void ReadSettings(ModelReader& file, ModelSpec& model) {
  ReadStreamCount(file, model);
  // Of one stream, or of all.
  file.Within("embedding_length_out", model.hidden, model.residual_width(), model.hidden);
  file.Require(std::ranges::max(ReadCompressRatios(file, model)) > 0,
               "%s is 0 for every layer, which is not supported", file.Key(kRatiosKey));
  RefuseLostLayer(file, model);
}

FeedForward ReadMoe(const LayerReader& layer) {
  ModelReader& file = layer.file;
  const bool is_hashed = layer.index < file.Within("hash_layer_count", 0, kMaxWidth);
  file.Ignore(layer("exp_probs_b_vl.bias"));  // Only image tokens are routed by it.
  return Moe(layer, {.score = RouterScore::kSqrtSoftplus,
                     .choice = is_hashed ? ExpertChoice::kByToken : ExpertChoice::kByBiasedScore,
                     .routed_scale = file.Positive("expert_weights_scale"),
                     .shared = SharedExpert::kPlain});
}

Layer ReadLayer(const LayerReader& layer) {
  const int ratio = layer.is_draft ? 0 : ReadCompressRatios(layer.file, layer.model)[layer.index];
  const auto connect = [&](const char* prefix, const char* norm) {
    return SinkhornHyperConnection(layer.Under(layer(prefix)), PreNorm(layer, norm).norm);
  };
  return {.mixer = CompressedAttention(layer, {.ratio = ratio, .overlaps = ratio == kSparseRatio}),
          .ffn = Clamped(layer, ReadMoe(layer)),
          .mixer_residual = connect("hc_attn_", "attn_norm.weight"),
          .ffn_residual = connect("hc_ffn_", "ffn_norm.weight")};
}

// An MTP file names its last hyper-connection as the model's file does its own.
Residual ReadOutput(const LayerReader& end) {
  return SinkhornHyperConnection(end.Under("output_hc_"), OutputNorm(end).norm, StreamUse::kRead);
}

}  // namespace

extern const Family kDeepSeek4 = {.architecture = "deepseek4",
                                  .read_settings = ReadSettings,
                                  .read_layer = ReadLayer,
                                  .read_output = ReadOutput,
                                  .has_draft_head = true};

}  // namespace yoke

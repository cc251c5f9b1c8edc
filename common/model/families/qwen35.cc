// Qwen3-Next, and Qwen3.5 to 3.8: mostly gated delta nets and some gated attention, then a dense
// block, or routed experts and a shared one.
#include "common/model/blocks/attention.h"
#include "common/model/blocks/feed_forward.h"
#include "common/model/blocks/gated_delta_net.h"
#include "common/model/family.h"

namespace yoke {
namespace {

void ReadSettings(ModelReader& file, ModelSpec& model) { ReadMropeSections(file, model.rope); }

template <bool kHasExperts>
Layer ReadLayer(const LayerReader& layer) {
  return {.mixer = IsRecurrent(layer)
                       ? GatedDeltaNet(layer, OutputGate::kSilu)
                       : GroupedQueryAttention(layer, {.qk_norm = true, .output_gate = true}),
          .ffn = kHasExperts ? Moe(layer, {.shared = SharedExpert::kGated}) : DenseFfn(layer),
          .mixer_residual = PreNorm(layer, "attn_norm.weight"),
          .ffn_residual = PreNorm(layer, "post_attention_norm.weight")};
}

}  // namespace

extern const Family kQwen3Next = {
    .architecture = "qwen3next", .read_layer = ReadLayer<true>, .has_draft_head = true};

extern const Family kQwen35 = {.architecture = "qwen35",
                               .read_settings = ReadSettings,
                               .read_layer = ReadLayer<false>,
                               .has_draft_head = true,
                               .takes_images = true};

extern const Family kQwen35Moe = {.architecture = "qwen35moe",
                                  .read_settings = ReadSettings,
                                  .read_layer = ReadLayer<true>,
                                  .has_draft_head = true,
                                  .takes_images = true};

}  // namespace yoke

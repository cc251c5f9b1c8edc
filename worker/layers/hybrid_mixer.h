// The mixer of a model in which delta nets and gated attention take turns.
#pragma once

#include <memory>

#include "worker/layers/delta_net.h"
#include "worker/layers/gated_attention.h"

namespace yoke {

inline std::unique_ptr<LayerBlock> LoadHybridMixer(const ModelSource& source, int layer) {
  const LayerLayout& share = source.layout.layers[layer];
  if (source.spec.layers[layer].mixer == MixerKind::kDelta) {
    return std::make_unique<DeltaNet>(source, share.delta);
  }
  return std::make_unique<GatedAttention>(source, share.attention);
}

}  // namespace yoke

// Multi-head latent attention (MLA) without RoPE, made sparse by an indexer over blocks of tokens.
#pragma once

#include "common/model/layer_reader.h"

namespace yoke {

// Only one latent vector is cached for each token. Each head's key matrix is absorbed into its
// query, and its value matrix applied to its result, so this is multi-query attention in which the
// latent is both key and value. Without an indexer, the layer reuses the choice in kCarriedChoice.
Mixer LatentAttention(const LayerReader& layer, bool has_indexer);

// The tokens in one of the indexer's blocks.
int ReadIndexerBlock(ModelReader& file);

}  // namespace yoke

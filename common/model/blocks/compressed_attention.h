// Multi-query attention in which one vector is both key and value. It attends to a sliding window,
// and to compressed entries that each pool a block of earlier tokens.
#pragma once

#include "common/model/layer_reader.h"

namespace yoke {

// An entry stands for `ratio` tokens; with 0 there is only the window. If the layer `is_sparse`,
// blocks overlap and an indexer chooses among the entries.
Mixer CompressedAttention(const LayerReader& layer, int ratio, bool is_sparse);

}  // namespace yoke

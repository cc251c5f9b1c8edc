// Multi-query attention in which one vector is both key and value. It attends to a sliding window,
// and to compressed entries that each pool a block of earlier tokens.
#pragma once

#include <optional>

#include "common/model/layer_reader.h"

namespace yoke {

struct CompressionOptions {
  int ratio = 0;  // The tokens of an entry. With 0 there is only the window.
  // Blocks overlap, and an indexer with a compressor of its own chooses among them.
  bool overlaps = false;
  bool norms_queries = true;

  // If this is given, that layer makes the entries, and an index key from each, for this layer too.
  std::optional<int> source;
  bool chooses = false;  // Among those, or else it reuses the last choice.
  op::IndexerCandidates candidates;
};

Mixer CompressedAttention(const LayerReader& layer, const CompressionOptions& options);

// Declares what layers with a `source` leave for later ones.
void CarrySharedEntries(ModelReader& file, ModelSpec& model);

}  // namespace yoke

// Grouped-query attention (GQA), with the options in which families differ.
#pragma once

#include <optional>

#include "common/model/layer_reader.h"

namespace yoke {

struct AttentionOptions {
  std::optional<Rope> rope;  // Or else the model's.
  RopePairs rope_pairs = RopePairs::kHalves;
  bool qk_norm = false;     // Queries and keys get an RMS norm per head.
  bool value_norm = false;  // Values get one without weights.
  bool has_values = true;   // Or else they come from the keys' matrix.
  bool sinks = false;
  bool output_gate = false;  // In attn_q, each head's query is followed by a gate for its output.
  float scale = 0;           // Of the scores. 0 for 1 / sqrt(head_dim).
  // The tokens that a query sees, or 0 for all. If this is not given, a file must ask for none.
  std::optional<int> sliding_window;
  // If not 0, attention is sparse: an indexer chooses among blocks of so many tokens.
  int indexer_block = 0;
};

// The projections have biases if the file has them. Those of queries and keys precede their norms.
Mixer GroupedQueryAttention(const LayerReader& layer, const AttentionOptions& options);

// The rest serves every kind of attention.

struct HeadShape {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int value_dim = 0;  // At most `head_dim`.
  float scale = 1;    // Of the scores.
};

HeadShape ReadHeadShape(const LayerReader& layer, const AttentionOptions& options = {});

struct IndexerShape {
  int heads = 0;
  int head_dim = 0;
  int top_k = 0;
};

// If the file's top-k counts tokens, the result's counts blocks of `block` tokens.
IndexerShape ReadIndexerShape(const LayerReader& layer, int block = 1);

// Queries that pass through a low rank, and those of an indexer that starts from there too.
struct LowRankQueries {
  TensorView down, norm, up;
  TensorView index_up, index_weights;  // Empty without an indexer.

  static LowRankQueries Read(const LayerReader& layer, int width, const IndexerShape* indexer);
};

// The name under which an indexer's choice is carried to the layers that reuse it.
inline constexpr const char* kCarriedChoice = "top-k";

// For each layer, the tokens that it pools into one entry, or 0.
std::vector<int> ReadCompressRatios(ModelReader& file, const ModelSpec& model, int least = 2);

// The fewest units of `width` columns after which `matrix` can be cut.
int UnitsPerCut(const TensorView& matrix, int width);

}  // namespace yoke

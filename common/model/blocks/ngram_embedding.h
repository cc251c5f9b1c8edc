// Per-layer embeddings (PLE): adds rows of a large table, found by hashing the last tokens, to the
// residual streams. The host reads those rows from the file.
#pragma once

#include "common/model/layer_reader.h"

namespace yoke {

// In each layer that has it, and for each n from 2 to `longest`, `heads_per_ngram` heads hash the
// last n tokens.
struct NgramTableSpec {
  TensorView rows;
  int longest = 0;
  int heads_per_ngram = 0;
  std::vector<uint64_t> multipliers;  // By layer, and then by a token's distance.
  std::vector<Interval> heads;        // Their rows, by layer.
  int pad_token = 0;                  // Stands in for the tokens that an n-gram cannot reach.
  int end_token = -1;                 // No n-gram reaches past it.
  std::vector<int64_t> token_map;     // What is hashed for each token, if not itself.

  // Gives each head's row for the last of `tokens`.
  void FindRows(std::span<const int32_t> tokens, int32_t* found) const;
  int width() const { return static_cast<int>(heads.size()) * rows.columns; }
};

struct NgramEmbedding {
  NgramTableSpec table;
  std::function<void(ProgramBuilder&, const op::Streams&)> emit;
};

// Null unless this is the one layer that has it.
std::shared_ptr<const NgramEmbedding> ReadNgramEmbedding(const LayerReader& layer);

// DeepSeek's Engram, which several layers may have, and which has no convolution. Null in the rest.
std::shared_ptr<const NgramEmbedding> ReadEngram(const LayerReader& layer);

// The model must have one.
const NgramTableSpec& NgramTableOf(const ModelSpec& model);

}  // namespace yoke

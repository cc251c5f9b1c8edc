// Per-layer embeddings (PLE): adds rows of a large table, found by hashing the last tokens, to the
// residual streams. The host reads those rows from the file.
#pragma once

#include "common/model/layer_reader.h"

namespace yoke {

// For each n from 2 on, `heads_per_ngram` heads hash the last n tokens.
struct NgramTableSpec {
  TensorView rows;
  std::vector<uint64_t> multipliers;  // By a token's distance.
  std::vector<Interval> heads;        // Their rows.
  int heads_per_ngram = 0;
  int end_token = 0;  // No n-gram reaches past it.

  int width() const { return static_cast<int>(heads.size()) * rows.columns; }
};

struct NgramEmbedding {
  NgramTableSpec table;
  std::function<void(ProgramBuilder&, const op::Streams&)> emit;
};

// Null unless this is the one layer that has it.
std::shared_ptr<const NgramEmbedding> ReadNgramEmbedding(const LayerReader& layer);

// The model must have one.
const NgramTableSpec& NgramTableOf(const ModelSpec& model);

}  // namespace yoke

// The weights of one layer. docs/models.md says what each kind of block computes.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "common/architectures/window.h"

namespace yoke {

// Throughout, `norm` is that of the block's input, and a window is empty if the model lacks it.

// Chooses the blocks of `ratio` tokens that a query attends to.
struct BlockIndexSpec {
  int ratio = 0;  // 0 if attention is dense.
  Window query, key, query_norm, key_norm;
};

struct AttentionSpec {
  Window norm;
  Window query, key, value, output;  // With ModelSpec::gates_heads, each query precedes its gate.
  Window query_norm, key_norm;
  BlockIndexSpec index;
};

// A gated delta net. Value head j reads key head j % key heads.
struct DeltaSpec {
  Window norm;
  Window qkv, gate, beta, alpha, output;
  Window convolution;  // A row of taps for each row of `qkv`.
  Window rates, alpha_bias, head_norm;
};

// Pools each block of tokens into one entry.
struct CompressorSpec {
  Window value, gate;
  Window gate_bias;  // A row for each position in the block.
  Window norm;
};

// Attention to the last few tokens, and to compressed entries for all before them.
struct CompressedSpec {
  int ratio = 0;  // Tokens in an entry; 0 if there are no entries.
  Window norm;
  Window query_down, query_norm, query_up;
  Window kv, kv_norm, sinks;
  Window output_down, output_up;  // The first stacks a matrix for each group of heads.
  CompressorSpec compressor;
  CompressorSpec index_compressor;
  Window index_query, index_weights;
};

// How a block reads and writes a residual of several streams.
struct StreamsSpec {
  // A gate for each value of each stream, made through a low rank.
  Window norm, down, inject, up;
  // Or a weight for each stream, and a matrix that mixes them.
  Window mixes, scales, bases;
};

// Adds rows of a large table, found by hashing the last tokens, to the streams.
struct NgramSpec {
  Window key, value, key_norm, query_norm;
  Window convolution, convolution_norm;
};

// Makes a draft head's input from a token's embedding and the hidden row before it.
struct JoinSpec {
  Window embedding_norm;
  Window hidden_norm;  // For each stream, or one for all.
  Window matrix;
};

// The matrices of a SwiGLU block.
struct GatedSpec {
  Window gate, up, down;

  // The block with only these columns of its inner width.
  GatedSpec Cut(Interval columns) const {
    return {gate.CutRows(columns), up.CutRows(columns), down.CutColumns(columns)};
  }
};

enum class MixerKind : uint8_t { kAttention, kDelta, kCompressed };

// A mixer along the sequence, and then a feed-forward block: `dense`, or `router` and `experts`, or
// both. Beside experts, `dense` is the shared expert.
struct LayerSpec {
  MixerKind mixer = MixerKind::kAttention;
  AttentionSpec attention;
  DeltaSpec delta;
  CompressedSpec compressed;
  NgramSpec ngrams;
  StreamsSpec mixer_streams, feed_forward_streams;

  Window feed_forward_norm;
  GatedSpec dense;
  Window dense_gate;  // A vector whose product with the input scales `dense`, through a sigmoid.
  Window router;
  Window router_bias;              // Added to the scores, only to choose.
  Window token_experts;            // Or else a row of int32 ids for each token.
  std::vector<GatedSpec> experts;  // All of the same types.
  // Gates are capped at these, and ups at these and their negatives.
  float dense_limit = std::numeric_limits<float>::infinity();
  float expert_limit = std::numeric_limits<float>::infinity();
};

}  // namespace yoke

// A layer of a decoder, as the blocks that a family file has wired together. A block is described
// once: it reads its weights, and returns a function that emits the ops of a rank's shard of them.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "common/program/builder.h"

namespace yoke {

struct NgramEmbedding;

// The block of a layer that mixes along the sequence. It alone touches what a sequence keeps.
struct Mixer {
  const char* kind = "";  // The same for mixers that tensor parallelism divides alike.
  int heads = 0;          // Query heads, or the key heads of a delta net.
  int cut = 1;            // Shards end at multiples of this.
  int group = 1;          // So many heads share a KV head, which a cut among them duplicates.
  // Emits the work of some heads. `input` may be the rows of `out`. If those are empty, the output
  // is not needed, but later positions must find what they need.
  std::function<void(ProgramBuilder&, Interval heads, const op::Normed& input, const op::Sum& out)>
      emit;
};

// A dense SwiGLU block, or routed experts, or both: the dense block is then the shared expert.
struct FeedForward {
  FfnWeights dense;
  TensorView dense_gate;  // A vector whose product with the input scales `dense`, by a sigmoid.
  SwiGluForm dense_activation;

  std::vector<FfnWeights> experts;  // All of the same types.
  FfnWeights expert_biases;         // Each with a row for each expert. May be empty.
  FfnWeights expert_scales;         // Of each expert's stored weights. Any may be empty.
  SwiGluForm activation;
  TensorView router, router_bias, selection_bias, hash_table;
  RouterRule rule;
  float routed_scale = 1;  // What the weights of a token's experts sum to.
  // If these are given, the experts are a branch of their own beside the dense block. They and
  // their router each have a norm of the input, and their output is the block's second part.
  TensorView experts_norm, router_norm;
  float router_norm_scale = 1;

  int dense_width() const { return dense.gate.rows; }
  int expert_count() const { return static_cast<int>(experts.size()); }
  int expert_width() const { return experts.empty() ? 0 : experts.front().gate.rows; }
};

// How a block gets its input from the residual, and adds its output to it.
struct Residual {
  TensorView norm;  // Of the input. May be empty.
  // Only with a single stream. The output's norm, and one value that then scales the residual.
  TensorView post_norm, scale;
  std::array<TensorView, 2> part_norms;  // Before that, if the output comes in two parts.
  // Only with hyper-connections. Emits the blend of the streams into `out`, and leaves in `factors`
  // what writing them needs.
  std::function<void(ProgramBuilder&, const op::Streams&, op::StreamFactors factors, op::Rows out)>
      blend;
  bool mixes_streams = false;  // Among themselves, as it writes them.
  std::function<void(ProgramBuilder&, const op::Streams&)> after_writing;  // Linear. May be null.
};

struct Layer {
  Mixer mixer;
  FeedForward ffn;
  Residual mixer_residual, ffn_residual;
  std::shared_ptr<const NgramEmbedding> ngrams;  // Added before the mixer. May be null.
};

}  // namespace yoke

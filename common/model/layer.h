// A layer of a decoder, as the blocks that a family file has wired together. A block keeps views of
// its weights, and describes itself once, by emitting the ops of a rank's shard of it.
#pragma once

#include <memory>
#include <vector>

#include "common/program/operands.h"
#include "common/program/weights.h"

namespace yoke {

class ProgramBuilder;
struct NgramEmbedding;

// How tensor parallelism may divide a mixer.
struct HeadSharding {
  const char* kind = "";  // The same for mixers that divide alike.
  int heads = 0;          // Query heads, or the key heads of a delta net.
  int cut = 1;            // Ranges end at multiples of this.
  int group = 1;          // So many heads share a KV head, which a cut among them duplicates.
};

// The block of a layer that mixes along the sequence. It alone touches what a sequence keeps.
class Mixer {
 public:
  virtual ~Mixer() = default;

  virtual HeadSharding sharding() const = 0;

  // Emits the work of `heads`, which are not empty. `input` may be the rows of `out`. If those are
  // empty, the output is not needed, but later positions must find what they need.
  virtual void Emit(ProgramBuilder& builder, Interval heads, const op::Normed& input,
                    const op::Sum& out) const = 0;
};

// A dense SwiGLU block, or routed experts, or both: the dense block is then the shared expert.
struct FeedForward {
  FfnWeights dense;
  TensorView dense_gate;  // A vector whose product with the input scales `dense`, by a sigmoid.
  float dense_limit = kNoLimit;  // See SwiGluForm.

  std::vector<FfnWeights> experts;  // All of the same types.
  FfnWeights expert_biases;         // Each with a row for each expert. May be empty.
  SwiGluForm activation;
  TensorView router, router_bias, selection_bias, hash_table;
  RouterRule rule;
  float routed_scale = 1;  // What the weights of a token's experts sum to.

  int dense_width() const { return dense.gate.rows; }
  int expert_count() const { return static_cast<int>(experts.size()); }
  int expert_width() const { return experts.empty() ? 0 : experts.front().gate.rows; }
};

// How a block reads and writes a residual of several streams.
class HyperConnection {
 public:
  virtual ~HyperConnection() = default;

  // Emits the blend of the streams into `out`, and leaves in `factors` what writing them needs.
  virtual void Read(ProgramBuilder& builder, const op::Streams& streams, op::Rows factors,
                    op::Rows out) const = 0;
  // Whether writing also mixes the streams among themselves.
  virtual bool mixes() const = 0;
};

// How a block gets its input from the residual, and adds its output to it.
struct Residual {
  std::shared_ptr<const HyperConnection> hyper_connection;  // Null for a single stream.
  TensorView norm;                                          // Of the input. May be empty.
};

struct Layer {
  std::shared_ptr<const Mixer> mixer;
  FeedForward ffn;
  Residual mixer_residual, ffn_residual;
  std::shared_ptr<const NgramEmbedding> ngrams;  // Added before the mixer. May be null.
};

}  // namespace yoke

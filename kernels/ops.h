// The contract of every op. An op is a fused phase of a layer, and kernels/cpu and kernels/cuda
// each implement all of them.
#pragma once

#include <span>

#include "kernels/mailbox.h"
#include "kernels/operands.h"

namespace yoke {

struct PatchHeads;      // kernels/images.h
struct RowOp;           // kernels/rowwise/row_op.h
struct DeltaRule;       // kernels/rowwise/delta.h
struct EntryAttention;  // These three are in kernels/entries.h.
struct IndexSearch;
struct Selection;

// Ops run in the order of the calls, perhaps after the call returns. They allocate nothing, and
// their sizes must be positive and lie within the limits given to Backend::Reserve. A failure on
// the device shows at the next Fence::Wait. One thread makes all calls.
//
// Products with quantised weights may round their input to 8 bits in groups of 32, and products
// with float weights to float16. On the CPU, a row's result does not depend on the other rows, on
// how a sequence is cut into runs, or on the number of threads.
class Ops {
 public:
  virtual ~Ops() = default;

  // out = scale * table[token - first_token], for the token at each row's place. A token outside
  // the table and a padding row give zeros, so that ranks can hold a share of the table and sum.
  // If `out` is several times as wide as the table, it gets as many copies.
  virtual void Embed(const Batch& batch, const TokenTable& tokens, const Matrix& table,
                     int first_token, float scale, Rows out) = 0;

  // Writes the products of the matrices side by side from the start of each row of `out`,
  // which may be wider than they are.
  virtual void Project(int rows, const Normed& input, std::span<const Matrix> matrices,
                       Rows out) = 0;

  // Adds the product of `matrix` and `input` into `sum`.
  virtual void ProjectInto(int rows, const Operand& input, const Matrix& matrix,
                           const Sum& sum) = 0;

  // Like Project, but matrix i takes the i-th of as many operands, which follow `first` in memory.
  virtual void ProjectEach(int rows, const Operand& first, std::span<const Matrix> matrices,
                           Rows out) = 0;

  // Each row of `qkv` holds its query heads, then its keys, then its values. Applies the head norms
  // and RoPE, stores keys and values at the row's place, and attends to that position and all
  // before it. Returns the heads' results side by side, and may overwrite `qkv`.
  virtual Operand Attend(const Batch& batch, Rows qkv, const Attention& attention,
                         const KvLayer& kv) = 0;

  // Runs one of the light ops that kernels/rowwise writes once for both back ends.
  virtual void Apply(const Batch& batch, const RowOp& op) = 0;

  // Room for such an op to write, in the memory of Attend's result.
  virtual Operand NewOperand(int width) = 0;

  // The arguments of these three give their contracts.
  virtual void Recur(const Batch& batch, const DeltaRule& rule) = 0;
  virtual Selection Select(const Batch& batch, const IndexSearch& search) = 0;
  virtual void AttendEntries(const Batch& batch, const EntryAttention& attention) = 0;

  // Each of `rows` patches from `first` on, a multiple of kPageTokens, attends to all patches, with
  // scores divided by the root of a head's width. Returns the heads' results in a NewOperand.
  virtual Operand AttendPatches(const PatchHeads& heads, int first, int rows) = 0;

  // Returns SiLU(min(gate * input, limit)) * clamp(up * input, -limit, limit): the first half of a
  // dense feed-forward block.
  virtual Operand GatedUp(int rows, const Normed& input, const Matrix& gate, const Matrix& up,
                          float limit) = 0;

  // Chooses each row's experts. Equal batches give equal choices on any two devices of a back end.
  // The rows of `input` must stay as they are until ExpertsUp has run.
  virtual Routing Route(const Batch& batch, const Normed& input, const Router& router) = 0;

  // GatedUp for each row and each of its experts, with their biases and their activation.
  virtual Operand ExpertsUp(const Batch& batch, const Routing& routing, const Experts& experts) = 0;

  // Adds each row's weighted sum of its experts' down projections into `sum`.
  //
  // With more than kMostRowsWithoutWaves rows, ExpertsUp and this may be repeated after one Route.
  // Waves of ascending ids give the same sum to the bit, wherever they are cut.
  virtual void ExpertsDown(const Batch& batch, const Routing& routing, const Operand& input,
                           const Experts& experts, const Sum& sum) = 0;

  // `shape.slots` is not used. Each `from` is in the back end's memory, or page-locked.
  virtual void FetchExperts(std::span<const Fetch> fetches, const Experts& shape, int hidden) = 0;

  // Follows Route, with the same `input`. Sends the host the rows and their choices, waits for its
  // answer, makes the fetches, and enters the placements in the table at `experts.slots`.
  virtual void AskForExperts(const Batch& batch, const Normed& input, const Routing& routing,
                             const Experts& experts, const Mail& mail) = 0;

  // Follows ExpertsDown. If the host computes a part, waits for that and adds `scale` times it.
  virtual void AddHostExperts(int rows, const Mail& mail, float scale, Rows sum) = 0;

  // out[i] = input[indices[i]] for `rows` rows.
  virtual void PickRows(int rows, const int32_t* indices, Rows input, Rows out) = 0;

  // Gives the token that follows each row's place, with `sampling[slot]`. Within the prompt that is
  // the table's token, which scores it. After the prompt it is drawn: the kept token with the
  // largest logit / temperature + GumbelNoise(seed, position, token) (kernels/sampling_math.h).
  virtual void Sample(int rows, const RowPlace* places, Rows logits, const TokenTable& tokens,
                      const Sampling* sampling, SampledToken* out) = 0;

  // Stores each row's token in the table, at the position after the row's place.
  virtual void AppendTokens(int rows, const RowPlace* places, const SampledToken* sampled,
                            const TokenTable& tokens) = 0;
};

inline void MixExperts(Ops& ops, const Batch& batch, const Routing& routing, const Experts& experts,
                       const Sum& sum) {
  ops.ExpertsDown(batch, routing, ops.ExpertsUp(batch, routing, experts), experts, sum);
}

}  // namespace yoke

// The contract of every op. An op is a fused phase of a layer, and kernels/cpu and kernels/cuda
// each implement all of them.
#pragma once

#include <optional>
#include <span>

#include "kernels/operands.h"

namespace yoke {

struct HostLink;  // These two are in kernels/host_link.h.
struct LookupRequest;
struct MissRequest;             // kernels/miss_channel.h
struct PatchHeads;              // kernels/images.h
struct RowOp;                   // kernels/rowwise/row_op.h
struct DeltaRule;               // kernels/rowwise/gated_delta_rule.h
struct SparseAttentionProblem;  // These three are in kernels/sparse_attention.h.
struct IndexerProblem;
struct TopKIndices;
struct GatedStreams;  // kernels/rowwise/hyper_connections.h
namespace rowwise {
struct PrepareDelta;
struct FinishHeads;
}  // namespace rowwise

// Ops run in the order of the calls, perhaps after the call returns. They allocate nothing, and
// their sizes must be positive and lie within the limits given to Backend::Reserve. A failure on
// the device shows at the next Fence::Wait. One thread makes all calls.
//
// GEMMs with quantised weights may round their input to 8 bits in groups of 32, and those with
// float weights to float16. On the CPU, a row's result does not depend on the other rows, on how a
// prompt is cut into chunks, or on the number of threads.
class Ops {
 public:
  virtual ~Ops() = default;

  // out = scale * table[token - first_token], for the token at each row's place. A token outside
  // the table and a padding row give zeros, so that ranks can shard the table and all-reduce. If
  // `out` is several times as wide as the table, it gets as many copies.
  virtual void Embed(const Batch& batch, const TokenTable& tokens, const Matrix& table,
                     int first_token, float scale, Rows out) = 0;

  // RMS norm, then a GEMM with each matrix. The results lie side by side from the start of each row
  // of `out`, which may be wider than they are.
  virtual void NormGemm(int rows, const Normed& input, std::span<const Matrix> matrices,
                        Rows out) = 0;

  // Multiplies `input` by `matrix`, and accumulates into `sum`.
  virtual void Gemm(int rows, const Operand& input, const Matrix& matrix, const Sum& sum) = 0;

  // Like NormGemm, but matrix i takes the i-th of as many operands, which follow `first` in memory.
  // Matrices that are alike, and evenly spaced in memory, run as one kernel.
  virtual void BatchedGemm(int rows, const Operand& first, std::span<const Matrix> matrices,
                           Rows out) = 0;

  // Causal paged attention. Each row of `qkv` holds its query heads, then its keys, then its
  // values. Applies QK-norm and RoPE, writes keys and values to the cache at the row's place, and
  // attends to that position and all before it. Returns the heads' results side by side, and may
  // overwrite `qkv`.
  virtual Operand FusedAttention(const Batch& batch, Rows qkv, const Attention& attention,
                                 const KvLayer& kv) = 0;

  // Runs one of the light ops that kernels/rowwise writes once for both back ends.
  virtual void Apply(const Batch& batch, const RowOp& op) = 0;

  // Room for such an op to write, in the memory of FusedAttention's result.
  virtual Operand NewOperand(int width) = 0;

  // The arguments of these three give their contracts.
  virtual void GatedDeltaRule(const Batch& batch, const DeltaRule& rule) = 0;
  virtual TopKIndices IndexerTopK(const Batch& batch, const IndexerProblem& search) = 0;
  virtual void SparseAttention(const Batch& batch, const SparseAttentionProblem& attention) = 0;

  // The vision encoder's attention. Each of `rows` patches from `first` on, a multiple of
  // kPageTokens, attends to all patches, with scores divided by sqrt(head_dim). Returns the heads'
  // results in a NewOperand.
  virtual Operand AttendPatches(const PatchHeads& heads, int first, int rows) = 0;

  // Returns the activation of gate * input and up * input: the first half of a dense feed-forward
  // block.
  virtual Operand GateUpGemm(int rows, const Normed& input, const Matrix& gate, const Matrix& up,
                             const SwiGluForm& activation) = 0;

  // Chooses each row's experts. Equal batches give equal choices on like devices, and see Router.
  // The rows of `input` must stay as they are until MoeGateUp has run.
  virtual Routing Route(const Batch& batch, const Normed& input, const Router& router) = 0;

  // GateUpGemm for each row and each of its experts, with their biases.
  virtual Operand MoeGateUp(const Batch& batch, const Routing& routing, const Experts& experts) = 0;

  // Adds each row's weighted sum of its experts' down projections into `sum`.
  //
  // With more than kMostRowsWithoutWaves rows, MoeGateUp and this may be repeated after one Route.
  // Waves of ascending ids give the same sum to the bit, wherever they are cut.
  virtual void MoeDown(const Batch& batch, const Routing& routing, const Operand& input,
                       const Experts& experts, const Sum& sum) = 0;

  // `shape.slots` is not used. Each `from` is in the back end's memory, or page-locked.
  virtual void FetchExperts(std::span<const Fetch> fetches, const Experts& shape, int hidden) = 0;

  // Follows Route, with the same `input`, for offloaded experts. Puts the uploads that have landed
  // into their slots, and tells the host of the rows' choices and misses. Only if those are many,
  // it waits for the host's response and fetches the experts that it names.
  virtual void RequestExperts(const Batch& batch, const Normed& input, const Routing& routing,
                              const Experts& experts, const MissRequest& request) = 0;

  // Sends the host each row's last tokens, and does not wait.
  virtual void RequestLookup(const Batch& batch, const TokenTable& tokens,
                             const LookupRequest& request) = 0;

  // Ends each of those requests, after any work that need not wait. If the host has a result for
  // it, waits for that, and accumulates it into `sum`.
  virtual void AddHostRows(int rows, const HostLink& link, const Sum& sum) = 0;

  // out[i] = input[indices[i]] for `rows` rows.
  virtual void GatherRows(int rows, const int32_t* indices, Rows input, Rows out) = 0;

  // Gives the token that follows each row's place, with `sampling[slot]`. Within the prompt that is
  // the table's token, which scores it. After the prompt it is drawn: the kept token with the
  // largest logit / temperature + GumbelNoise(seed, position, token) (kernels/sampling_math.h).
  virtual void Sample(int rows, const RowPlace* places, Rows logits, const TokenTable& tokens,
                      const Sampling* sampling, SampledToken* out) = 0;

  // Stores each row's token in the table, at the position after the row's place.
  virtual void AppendTokens(int rows, const RowPlace* places, const SampledToken* sampled,
                            const TokenTable& tokens) = 0;

  // The rest are optional, and save a back end time where the rows are few.

  // Names the weights of the op after the next, which the next may bring into a cache.
  virtual void ExpectWeights(std::span<const std::byte> /*weights*/) {}

  // Either does nothing, or is Route, after which the first MoeDown also adds the shared expert's
  // output. `shape.slots` is not used.
  virtual std::optional<Routing> RouteWithShared(const Batch& /*batch*/, const Normed& /*input*/,
                                                 const Router& /*router*/, const Experts& /*shape*/,
                                                 const SharedFfn& /*ffn*/) {
    return std::nullopt;
  }

  // These do the work of several ops, or else nothing, and return whether they did.
  // NormGemm or Gemm, and then AddBiases.
  virtual bool FuseBiases(int /*rows*/, const Normed& /*input*/,
                          std::span<const Matrix> /*matrices*/, Rows /*out*/,
                          const float* /*biases*/) {
    return false;
  }
  virtual bool FuseBiases(int /*rows*/, const Operand& /*input*/, const Matrix& /*matrix*/,
                          const Sum& /*sum*/, const float* /*biases*/) {
    return false;
  }
  virtual bool FuseGatedStreams(int /*rows*/, const GatedStreams& /*problem*/) { return false; }
  // `prepare`, GatedDeltaRule and `finish`; for decode rows, also SaveHistory of the convolution.
  virtual bool FuseDeltaNet(const Batch& /*batch*/, const rowwise::PrepareDelta& /*prepare*/,
                            const rowwise::FinishHeads& /*finish*/) {
    return false;
  }
};

inline void RunMoe(Ops& ops, const Batch& batch, const Routing& routing, const Experts& experts,
                   const Sum& sum) {
  ops.MoeDown(batch, routing, ops.MoeGateUp(batch, routing, experts), experts, sum);
}

}  // namespace yoke

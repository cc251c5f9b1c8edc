// The closed set of ops. Each is a fused phase of a layer, as plain data. scratch.cc says what
// memory the kernels need for it, cost.cc what it reads and computes, and worker/runner/runner.cc
// which kernels run it. The kernels' headers give the exact arithmetic.
#pragma once

#include <array>
#include <variant>
#include <vector>

#include "common/base/image_limits.h"
#include "common/program/exchange.h"
#include "common/program/operands.h"
#include "common/program/tensor_view.h"

namespace yoke::op {

// Looks up each row's token. A token outside the table gives zeros, so that ranks can shard it. An
// `out` that is several times as wide as the table gets as many copies.
struct Embed {
  static constexpr const char* kName = "embed";
  Matrix table;
  int first_token = 0;
  float scale = 1;
  Rows out;
};

// Overwrites the embeddings of image placeholders with the vision encoder's output.
struct InsertImages {
  static constexpr const char* kName = "insert images";
  Rows rows;
};

// Runs in place. A rank that has no term for a reduction sends zeros.
struct Collective {
  static constexpr const char* kName = "collective";
  Exchange exchange;
  Rows rows;
  bool has_term = true;
  bool is_for_unlike_devices = false;  // Skipped where all ranks' GEMMs round alike.
  Rows residual;  // If set, an all-reduce's sum is added to it, and `rows` is left unspecified.

  // Whether it is an all-reduce of a block's output alone.
  bool IsOfOutput() const {
    return exchange.kind == Exchange::Kind::kAllReduce && rows.buffer != Buffer::kResidual;
  }
};

// Zeroes a term of a reduction.
struct Clear {
  static constexpr const char* kName = "clear";
  Rows out;
};

struct RmsNorm {
  static constexpr const char* kName = "RMS norm";
  Normed input;
  Rows out;
  bool adds = false;  // To what `out` holds, as a post-norm does.
  Vector scale;       // One value, by which all of `out` is then multiplied.
};

// Of the first `width` values of each row.
struct LayerNormInPlace {
  static constexpr const char* kName = "layer norm";
  Rows out;
  int width = 0;
  Vector scales, biases;
  float epsilon = 0;
};

// Multiplies one input by several matrices, and writes the results side by side.
struct NormGemm {
  static constexpr const char* kName = "norm + GEMM";
  Normed input;
  std::vector<Matrix> matrices;
  Rows out;
  Vector bias;  // As wide as `out`.
};

struct Gemm {
  static constexpr const char* kName = "GEMM";
  Packed input;
  Matrix matrix;
  Sum out;
  Vector bias;  // Not scaled.
};

// Matrix i multiplies input i. The results lie side by side.
struct BatchedGemm {
  static constexpr const char* kName = "batched GEMM";
  Packed input;
  std::vector<Matrix> matrices;
  Rows out;
};

// Takes the first `width` values of each row, and pads them with zeros or deals them out to
// several operands.
struct Pack {
  static constexpr const char* kName = "pack";
  Rows input;
  int width = 0;
  float silu_scale = 0;  // If not 0, a value x becomes SiLU(silu_scale * x).
  Packed out;
};

// Moves the batch's rows into the ring buffer. It follows the last op that reads the history.
struct SaveHistory {
  static constexpr const char* kName = "save history";
  History history;
};

// Equal heads in each row.
struct Heads {
  Rows rows;
  int count = 0;
  int stride = 0;  // From head to head.
  bool is_normed = false;
  Vector norm;  // Empty for ones.
  bool is_rotated = true;
};

// A first, coarse choice that later layers' indexers keep within: the `count` best blocks of keys.
struct IndexerCandidates {
  int count = 0;
  int block = 0;
  Rows kept;
  bool are_chosen_here = false;  // Then this indexer is not bound by them.
};

// Sparse attention: chooses the `top_k` blocks of tokens with the best sum over heads of
// weight * ReLU(query . key). Queries and key get the attention's RoPE.
struct Indexer {
  Heads queries;
  Rows weights;  // One for each head, or empty for ones.
  Heads key;     // Of the block that ends at the row.
  PagedCache cache;
  int top_k = 0;  // 0 for dense attention.
  // If given, it gets the choice for later layers. Without queries, it has an earlier layer's.
  Rows kept;
  IndexerCandidates candidates;
};

// The one attention contract. Heads get their norms and RoPE, keys and values enter the cache, and
// each query attends to the window and to the cache's entries up to its position.
struct Attention {
  static constexpr const char* kName = "attention";
  int head_dim = 0;
  // Query head h reads KV head (h + first_in_group) / group_size, so a shard may cut a GQA group.
  int group_size = 1;
  int first_in_group = 0;
  float scale = 1;    // Of the scores.
  float epsilon = 0;  // Of the heads' norms.
  Rope rope;

  Heads queries;
  Heads keys;
  // As wide as their stride, which is at most `head_dim`; the cache has room for that. If there are
  // none, keys serve as values, and RoPE is undone on the output.
  Heads values;
  PagedCache cache;
  History sliding_window;  // Stands in for `cache`, and has only the last tokens' keys and values.
  History window;  // Further recent tokens, outside the cache: one head that is key and value.
  Vector window_norm;
  Vector sinks;  // A score for each head that joins the softmax and has no value.
  Rows gates;    // With the queries' stride. Their sigmoids multiply the output.
  Indexer indexer;

  Packed out;
  bool is_output_used = true;  // If not, only the cache and the window need be written.

  // Whether the one fused kernel serves. The others keep a page's keys in another order.
  bool IsFused() const;
};

// At the last token of each block of `ratio`, pools the block: by a softmax of gates + bias, or
// evenly without a bias. Values and then gates start at column `first` of the history.
struct PoolBlocks {
  static constexpr const char* kName = "pool blocks";
  History input;
  int first = 0;
  int ratio = 0;
  bool overlaps = false;  // With the block before.
  Vector bias;
  Rows out;
};

// Causal and depthwise, with taps that lie `dilation` positions apart.
struct Convolution {
  History input;
  Vector weights;
  int taps = 0;
  int dilation = 1;
};

// Convolves queries, keys and values, runs the recurrence, and norms and gates its output.
struct GatedDeltaRule {
  static constexpr const char* kName = "gated delta rule";
  int key_heads = 0;
  int value_heads = 0;
  int head_dim = 0;
  Convolution convolution;
  Rows convolved;   // Scratch.
  Rows beta_alpha;  // Overwritten.
  Vector decay_rates, alpha_bias;
  State state;
  Vector norm;
  float epsilon = 0;
  Rows gates;
  bool gates_by_silu = false;  // Or else by a sigmoid.
  Packed out;
  // Value head j reads key head j % key_heads. With this, `out` has them by key head instead.
  bool groups_output = false;
  // In Kimi delta attention (KDA), these take the place of the alphas, and have one value and one
  // bias for each key channel. Overwritten.
  Rows channel_alphas;
  float decay_limit = kNoLimit;
};

// The activation of gate x and up x, times sigmoid(output_gate . x) if that is given, which needs
// an input without a norm.
struct SwiGlu {
  static constexpr const char* kName = "gate + up GEMM";
  Normed input;
  Matrix gate, up;
  SwiGluForm activation;
  Vector output_gate;
  Packed out;
};

// The one router contract. Its result, each row's experts and their weights, is alive until the
// next Route.
struct Route {
  static constexpr const char* kName = "route";
  Normed input;
  Matrix logits;
  Vector logit_bias;
  RouterRule rule;
  Vector selection_bias;  // Added to the scores to choose the experts, but not to weigh them.
  Vector hash_table;      // If given, it lists each token's experts.
  Vector norm;            // If given, the logits take these weights in place of the input's.
};

// Runs a later layer's router on the present layer's input, so that its experts can be prefetched.
struct ForecastRouting {
  static constexpr const char* kName = "forecast routing";
  Route route;
};

// A grouped GEMM: adds each row's weighted sum of the SwiGLU experts that this rank computes.
struct Experts {
  static constexpr const char* kName = "experts";
  int layer = 0;
  Normed input;  // That of Route.
  ExpertSlot slot;
  ExpertTables biases;
  ExpertTables scales;  // Of the stored weights.
  SwiGluForm activation;
  int count = 0;  // That this rank computes,
  int total = 0;  // out of these.
  int top_k = 0;
  // Of each expert's slot. Without one they are offloaded: the op requests the absent ones.
  Vector table;
  Sum out;
};

// Follows offloaded Experts, and adds what the host has computed for them.
struct AwaitExperts {
  static constexpr const char* kName = "await experts";
  Sum out;
};

// Waits for the rows that the host has looked up in the n-gram table.
struct AwaitNgrams {
  static constexpr const char* kName = "await n-grams";
};

// Norms each stream, and averages them under gates that a low-rank projection of them gives.
struct GateStreams {
  static constexpr const char* kName = "gate streams";
  Streams streams;
  Vector norm;
  float epsilon = 0;
  int rank = 0;
  // If the streams will be written, further rows of `down` or else `inject` give the factors.
  Matrix down, inject, up;
  Rows low, gates;  // Scratch.
  StreamFactors factors;
  Rows out;
};

// Sums the streams by `mixes`, which also give the matrix that Sinkhorn iterations balance.
// Without them, `bases` are the streams' weights.
struct WeighStreams {
  static constexpr const char* kName = "weigh streams";
  Streams streams;
  Rows mixes;
  Vector scales, bases;
  int sinkhorn_iterations = 0;
  float epsilon = 0;
  StreamFactors factors;  // Empty if the streams will not be written.
  Rows out;
  Rows given, passed;  // Weights to sum by in place of the op's own, and where its own go.
};

struct WriteStreams {
  static constexpr const char* kName = "write streams";
  Streams streams;
  Rows output;  // Of the block.
  StreamFactors factors;
  bool mixes = false;
  bool keep = true;  // As in Sum.
};

// Adds a value to each stream as far as its key matches, and then a convolution of those.
struct AddNgrams {
  static constexpr const char* kName = "add n-grams";
  Streams streams;
  Rows keys_and_value;
  Vector key_norm, stream_norm, convolution_norm;
  float epsilon = 0;
  Convolution convolution;  // The op fills its input. Without taps, there is none.
};

// The input of an MTP head: for each stream, the normed embedding and then the normed stream of
// the position before.
struct JoinWithPrevious {
  static constexpr const char* kName = "join with previous";
  Rows embeddings;
  Vector embedding_norm;
  History streams;
  Vector stream_norms;
  float epsilon = 0;
  Packed out;
};

// Each row's first `width` logits x become cap * tanh(x / cap).
struct SoftCap {
  static constexpr const char* kName = "soft cap";
  Rows out;
  int width = 0;
  float cap = 0;
};

// Brings each rank's shard of the vocabulary to the rank `to`.
struct GatherLogits {
  static constexpr const char* kName = "gather logits";
  Rows logits;
  int to = 0;
  std::vector<Interval> shards;  // By rank.
};

// Draws each row's next token by its sequence's sampling parameters.
struct Sample {
  static constexpr const char* kName = "sample";
  Rows logits;
};

// Exchanges the sampled tokens, and appends them to their sequences.
struct AppendTokens {
  static constexpr const char* kName = "append tokens";
  Exchange exchange;
};

// The rest belong to the vision encoder, whose rows are an image's patches.

struct CutPatches {
  static constexpr const char* kName = "cut patches";
  int side = 0;
  std::array<float, kImageChannels> means = {}, deviations = {};
  Packed out;
};

// Interpolates a square table of position embeddings.
struct PlacePatches {
  static constexpr const char* kName = "place patches";
  Vector table;
  int side = 0;
  Rows out;
};

// Each row of `out` takes as many rows of `input` as it is wider.
struct LayerNorm {
  static constexpr const char* kName = "layer norm";
  Rows input;
  Vector scales, biases;
  float epsilon = 0;
  Packed out;
};

struct Gelu {
  static constexpr const char* kName = "GELU";
  Rows input;
  Vector biases;
  bool is_exact = false;  // Or else the approximation with tanh.
  Packed out;
};

// Adds the biases, applies 2-D RoPE, and keeps queries, keys and values for AttendPatches.
struct StorePatchHeads {
  static constexpr const char* kName = "store patch heads";
  Rows qkv;
  Vector biases;
};

// Bidirectional attention to all of the image.
struct AttendPatches {
  static constexpr const char* kName = "attend patches";
  Packed out;
};

}  // namespace yoke::op

namespace yoke {

using Op = std::variant<
    op::Embed, op::InsertImages, op::Collective, op::Clear, op::RmsNorm, op::NormGemm, op::Gemm,
    op::BatchedGemm, op::Pack, op::SaveHistory, op::Attention, op::PoolBlocks, op::GatedDeltaRule,
    op::SwiGlu, op::Route, op::ForecastRouting, op::Experts, op::AwaitExperts, op::AwaitNgrams,
    op::GateStreams, op::WeighStreams, op::WriteStreams, op::AddNgrams, op::JoinWithPrevious,
    op::SoftCap, op::GatherLogits, op::Sample, op::AppendTokens, op::CutPatches, op::PlacePatches,
    op::LayerNorm, op::Gelu, op::StorePatchHeads, op::AttendPatches, op::LayerNormInPlace>;

}  // namespace yoke

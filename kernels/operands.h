// What ops take and return. These are views that own nothing. Pointers lie in the back end's
// memory unless a comment says "host".
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "common/base/op_limits.h"
#include "common/base/weight_type.h"
#include "common/program/conventions.h"

namespace yoke {

// Activations as float32, row after row with no gaps. These can be copied and exchanged.
struct Rows {
  float* data = nullptr;
  int width = 0;
};

// A GEMM's input, which one op hands to the next in the back end's own precision and scratch
// memory. Valid until the next op that returns an Operand of the same kind (attention or
// feed-forward).
struct Operand {
  void* data = nullptr;
  int width = 0;
};

// `rows` after an RMS norm: x * weights / sqrt(mean(x * x) + epsilon).
struct Normed {
  Rows rows;
  const float* weights = nullptr;  // Null for ones.
  float epsilon = 0;
  bool divides = true;  // Or else the rows are taken as they are, and `weights` is null.
};

// Where a block's output goes: rows = (keep ? rows : 0) + scale * output. When one rank keeps the
// residual and the others do not, the all-reduce also completes the residual addition.
struct Sum {
  Rows rows;
  bool keep = true;
  float scale = 1;
};

// A weight matrix in the file's block layout, perhaps a view of a wider one.
struct HostMatrix {
  const std::byte* data = nullptr;  // Host; any alignment.
  int64_t row_stride_bytes = 0;
  WeightType type = WeightType::kF32;
  int rows = 0;     // Outputs.
  int columns = 0;  // Inputs: a multiple of CutWeights(type).
};

// A weight matrix as Backend::LoadMatrix left it. It has as many bytes as in the file, in an order
// that is the back end's own, so it cannot be sliced.
struct Matrix {
  const std::byte* data = nullptr;
  WeightType type = WeightType::kF32;
  int rows = 0;
  int columns = 0;
  // The matrix is its stored weights times this. Those can reach 2,688, so a kernel scales before
  // it rounds a product or a sum to float16. Always 1 for a router and for hyper-connections.
  float scale = 1;
};

inline std::span<const std::byte> BytesOf(const Matrix& matrix) {
  return {matrix.data, static_cast<size_t>(matrix.rows * WeightBytes(matrix.type, matrix.columns))};
}

// The sequence and position that a row of a batch belongs to. A negative slot marks a padding row:
// it touches no sequence's state, and its results are unspecified.
struct RowPlace {
  int32_t slot = -1;
  int32_t position = 0;
};

// Two or more consecutive positions of one sequence, in consecutive rows. The kernels treat a
// verify batch as one too.
struct PrefillChunk {
  int first_row = 0;
  int rows = 0;
  RowPlace first;
};

// After this row of a prefill chunk, its sequence's recurrent state is also saved in `slot`, which
// has no row in the batch.
struct StateCheckpoint {
  int row = 0;
  int slot = 0;
};

// The rows of one step: first `decode_rows` rows of one sequence each, then the prefill chunks. A
// batch of decode rows alone is described by device memory, so Backend::LaunchGraph can repeat it.
struct Batch {
  int rows = 0;
  int decode_rows = 0;
  const RowPlace* places = nullptr;              // [rows]
  std::span<const PrefillChunk> prefills;        // Host.
  std::span<const StateCheckpoint> checkpoints;  // Host, by row.
  // If set, this is a verify batch that a graph can repeat: up to kMaxVerifyRows consecutive
  // positions of one sequence, or padding, and no `decode_rows`, `prefills` or `checkpoints`. It
  // has each row's StateCheckpoint::slot, or -1.
  const int32_t* verify_checkpoints = nullptr;
};

// Every slot's tokens by position: the prompt, then what was sampled.
struct TokenTable {
  int32_t* tokens = nullptr;
  int slot_stride = 0;
};

// One layer's keys and values. Position p of slot s lies in page
// page_table[s * slot_stride + p / kPageTokens], which starts at base + page * page_stride_bytes
// and gives this layer 2 * KV heads * KvBytes(type, kPageTokens, head_dim), in an order that is
// the back end's own. Pages start out zeroed, and are reused without being cleared.
struct KvLayer {
  std::byte* base = nullptr;
  int64_t page_stride_bytes = 0;
  const int32_t* page_table = nullptr;
  int slot_stride = 0;
  // Whether as many bytes again follow in each page. A back end may read them ahead.
  bool has_next_layer = false;
  KvType type = KvType::kF16;
};

// A rank's shard of grouped-query attention. Local query head h reads local KV head
// (h + first_in_group) / group_size, so a shard may begin or end inside a group.
struct Attention {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;  // One of kHeadDims.
  int group_size = 1;
  int first_in_group = 0;
  float scale = 1;                     // Of the scores.
  const float* query_norm = nullptr;   // [head_dim] weights of an RMS norm, or null for none.
  const float* key_norm = nullptr;     // Likewise.
  float epsilon = 0;                   // Of those norms.
  const float* frequencies = nullptr;  // [head_dim / 2] radians per position.
  RopePairs pairs = RopePairs::kHalves;
};

// What chooses a row's experts, where that is not their scores alone. Not for a softmax router.
struct ExpertSelection {
  const float* bias = nullptr;  // The experts are those with the largest score + bias,
  // or else those that this lists for the row's token: [vocabulary][top k].
  const int32_t* token_experts = nullptr;
  TokenTable tokens;
};

// Ties go to the lowest index.
struct Router {
  Matrix logits;  // A row for each of the layer's experts.
  RouterRule rule;
  ExpertSelection selection;
  const float* logit_bias = nullptr;
  const float* norm = nullptr;  // If set, the logits take these weights in place of the input's.
  bool serves_unlike_devices = false;  // Which must all compute the same logits, to the bit.
};

// Each row's experts, their weights and their input, in the back end's own layout and working
// memory. Valid until the next Route.
struct Routing {
  Operand input;
  int experts = 0;
  int experts_per_row = 0;
};

// One of a row's experts. A padding row's are -1.
struct Choice {
  int32_t expert;
  float weight;
};

// One of the three matrices inside every expert's slot.
struct ExpertPart {
  int64_t offset_bytes = 0;  // A multiple of kAlignmentBytes.
  WeightType type = WeightType::kF32;
  // If set, expert e adds the values from biases[e * bias_stride] on to its output. They lie
  // outside the slots, and on a GPU each expert's start at a multiple of 16 bytes.
  const float* biases = nullptr;
  int bias_stride = 0;
  const float* scales =
      nullptr;  // If set, each expert's Matrix::scale. It leaves the biases alone.
};

// An expert where it lies in RAM, or in the model's file.
struct HostExpert {
  HostMatrix gate, up, down;
};

// Brings an expert into the slot at `to`. At `from` it has its parts at the same offsets, but in
// the file's block layout.
struct Fetch {
  const std::byte* from;
  std::byte* to;
};

// A shared expert, which takes the routed ones' input.
struct SharedFfn {
  Matrix gate, up;
  Matrix down;  // Its scale takes the place of the sum's.
  SwiGluForm activation;
  const float* output_gate = nullptr;  // If set, sigmoid(this . input) multiplies the output.
};

// A rank's shard of a layer's experts. Ops find an expert only through `slots`, so the table can
// change between steps. An expert whose slot is null adds nothing on this rank.
struct Experts {
  const std::byte* const* slots = nullptr;  // [the layer's experts]
  ExpertPart gate, up, down;  // gate and up are width x hidden; down is hidden x width.
  int width = 0;
  // Nor does one with an id outside this range, which is the present wave of a streamed layer.
  int first = 0;
  int end = kMaxExperts;
  SwiGluForm activation;

  // Only for the CPU back end, and indexed by id.
  const HostExpert* hosted = nullptr;  // Stands in for `slots`, if set.
  int32_t* uses = nullptr;             // If set, MoeGateUp adds each expert's number of rows.
};

struct LogitBias {
  int32_t token = 0;
  float bias = 0;
};

// Bitmasks over the vocabulary, one after another, for `count` rows from position `first` on. Such
// a row draws only a token t with bit t % 32 of word t / 32.
struct RowMasks {
  const uint32_t* words = nullptr;
  int32_t first = 0;
  int32_t count = 0;
};

// How a slot's tokens are drawn. The steps apply in the order of the fields.
struct Sampling {
  // A logit whose token is in the sequence is divided by this if positive, and else multiplied.
  float repetition_penalty = 1;
  // A token that occurs n > 0 times after the prompt loses presence + n * frequency.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float temperature = 1;  // 0 takes the largest logit, ties to the lowest token.
  int32_t top_k = 0;      // Keeps the k best, ties to the lowest token; 0 keeps all.
  float top_p = 1;        // Of those, keeps the fewest best whose probability reaches top_p.
  float min_p = 0;        // Of those, keeps each with at least min_p times the best's probability.
  int32_t prompt_length = 0;
  int32_t top_logprobs = 0;  // Alternatives to report, at most kMaxTopLogprobs.
  int32_t bias_count = 0;
  // Added to their tokens' logits, after the penalties. In ascending order of token.
  const LogitBias* biases = nullptr;
  uint64_t seed = 0;
  RowMasks masks;  // These apply first.
};

// Log-probabilities are the model's, before penalties, biases and temperature. Where the logits are
// not finite, `logprob` is not either, but every token still lies within the vocabulary.
struct SampledToken {
  int32_t token = 0;
  float logprob = 0;
  int32_t top_tokens[kMaxTopLogprobs] = {};  // Best first, ties to the lowest token.
  float top_logprobs[kMaxTopLogprobs] = {};
};

}  // namespace yoke

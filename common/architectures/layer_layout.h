// Where a rank's share of one layer lies in its memory.
#pragma once

#include <cstdint>
#include <vector>

#include "common/architectures/model_spec.h"
#include "common/architectures/packer.h"

namespace yoke {

namespace v1 {
class LayerShare;
}

// The size of rowwise::StreamFactors.
inline constexpr int kStreamFactorFloats = (2 + kMaxStreams) * kMaxStreams;

// Blocks take their working rows in widths that keep them aligned.
constexpr int WorkingWidth(int width) { return RoundUp(width, 4); }

// Weights and their place in the weights' allocation. Vectors and small tables are stored as
// float32.
struct Placed {
  Window source;
  int64_t offset_bytes = 0;
  // If there are any, `source` is only the shape of a matrix of zeros that these are put into: side
  // by side if they have all of its rows, and else one below the other.
  std::vector<Window> pieces;
};

// A ring of a slot's last rows.
struct HistoryShare {
  int width = 0;
  int length = 0;
  int64_t offset_bytes = 0;  // In a slot's state.
};

struct BlockIndexShare {
  int ratio = 0;
  Placed query, key, query_norm, key_norm;
  HistoryShare keys;
  int64_t page_offset_bytes = 0;
};

// In each of these shares, nothing is placed if the rank has no part in the block.
struct AttentionShare {
  Interval heads, kv_heads;
  Placed norm, query, key, value, output, query_norm, key_norm;
  int64_t page_offset_bytes = 0;  // Of this layer in a KV page.
  int64_t page_bytes = 0;
  BlockIndexShare index;
};

struct DeltaShare {
  int key_heads = 0;
  int value_heads = 0;
  Placed norm, qkv, gate, beta, alpha, output, convolution, rates, alpha_bias, head_norm;
  HistoryShare inputs;
  int64_t state_offset_bytes = 0;
};

struct CompressorShare {
  Placed value, gate, gate_bias, norm;
  int64_t page_offset_bytes = 0;
};

struct CompressedShare {
  Interval heads;
  int ratio = 0;
  Placed norm, query_down, query_norm, query_up, kv, kv_norm, sinks;
  std::vector<Placed> output_down;  // For each of the rank's groups.
  Placed output_up;
  CompressorShare compressor, index_compressor;
  Placed index_query, index_weights;
  HistoryShare window, open_blocks;
};

struct StreamsShare {
  Placed norm, down, inject, up;  // `down` takes the rows of `inject` too if their types agree.
  int rank = 0;
  bool injects = false;
  Placed mixes, scales, bases;
};

struct NgramShare {
  Placed key, value, key_norm, query_norm, convolution, convolution_norm;
  HistoryShare inputs;
};

struct DenseShare {
  Interval columns;
  Placed norm, gate, up, down, output_gate;
};

// Each expert fills one slot with its gate, up and down matrices. With tiers, neither the table nor
// the slots lie among the weights.
struct ExpertsShare {
  Interval experts, columns;
  Interval shared;  // What the rank computes on the shared prompt path.
  Placed norm, router, router_bias, token_experts;
  bool has_tiers = false;
  int64_t table_offset_bytes = 0;  // Of a pointer for each of the layer's experts.
  int64_t slots_offset_bytes = 0;
  int64_t slot_bytes = 0;
  int64_t up_in_slot_bytes = 0;
  int64_t down_in_slot_bytes = 0;
};

struct JoinShare {
  Placed embedding_norm, stream_norms, matrix;
  HistoryShare streams;
};

// The matrices that every row is multiplied by.
struct Products {
  int count = 0;
  int64_t bytes = 0;
  int64_t weights = 0;
};

struct LayerLayout {
  NgramShare ngrams;
  StreamsShare mixer_streams;
  AttentionShare attention;
  DeltaShare delta;
  CompressedShare compressed;
  Products mixer_products;  // Of all the above.

  StreamsShare feed_forward_streams;
  DenseShare dense;
  Products dense_products;  // Of those two.
  ExpertsShare experts;
};

// Places a rank's shares one after another, and keeps track of what they need to run.
class SharePlacer {
 public:
  // `context` is the plan's.
  SharePlacer(const ModelSpec& model, KvType kv_type, int context);

  Placed Matrix(const Window& source);
  Placed Padded(const Window& source);  // With zeros, to whole groups.
  Placed Floats(const Window& source);
  int64_t Bytes(int64_t bytes) { return weights_.Take(bytes); }
  StreamsShare Streams(const StreamsSpec& spec);
  JoinShare Join(const JoinSpec& spec);
  LayerLayout Layer(const LayerSpec& spec, const v1::LayerShare& share, bool has_tiers);

  int64_t weight_bytes() const { return weights_.bytes(); }
  int64_t page_bytes() const { return page_.bytes(); }
  int64_t state_bytes() const { return state_.bytes(); }
  // The fields that depend on the shares.
  const OpLimits& limits() const { return limits_; }
  // The floats for each row that the blocks take from a Workspace.
  int working_width() const { return stream_width_ + block_width_; }

 private:
  Placed Matrix(Placed joined);
  Placed Floats(Placed joined);
  HistoryShare History(int width, int length);
  int64_t Entries(int tables, int width, int ratio);
  void NeedRows(std::initializer_list<int> widths);
  void NeedIndex(int ratio);

  NgramShare Ngrams(const NgramSpec& spec);
  AttentionShare Attention(const AttentionSpec& spec, Interval heads);
  DeltaShare Delta(const DeltaSpec& spec, Interval key_heads);
  CompressorShare Compressor(const CompressorSpec& spec, int ratio);
  CompressedShare Compressed(const CompressedSpec& spec, Interval heads);
  DenseShare Dense(const LayerSpec& spec, Interval columns);
  ExpertsShare Experts(const LayerSpec& spec, const v1::LayerShare& share, bool has_tiers);

  const ModelSpec& model_;
  KvType kv_type_;
  int context_;
  Packer weights_, page_, state_;
  Products products_;
  OpLimits limits_;
  int stream_width_ = 0;  // What stays in use while a block runs.
  int block_width_ = 0;
};

}  // namespace yoke

#include "common/model/blocks/attention.h"

#include <cmath>
#include <numeric>

#include "common/program/builder.h"

namespace yoke {
namespace {

class Gqa final : public Mixer {
 public:
  Gqa(const LayerReader& layer, const AttentionOptions& options)
      : shape_(ReadHeadShape(layer, options.scale)),
        query_dim_(options.output_gate ? 2 * shape_.head_dim : shape_.head_dim),
        sliding_window_(options.sliding_window.value_or(0)),
        epsilon_(layer.model.norm_epsilon),
        rope_(layer.model.rope) {
    rope_.pairs = options.rope_pairs;
    const int hidden = layer.model.hidden;
    const int queries = shape_.heads * query_dim_;
    const int keys = shape_.kv_heads * shape_.head_dim;
    qkv_ = layer.Matrices(
        "attn_qkv.weight",
        {{"attn_q.weight", queries}, {"attn_k.weight", keys}, {"attn_v.weight", keys}}, hidden);
    output_ = layer.Matrix("attn_output.weight", hidden, shape_.heads * shape_.head_dim);
    if (options.qkv_bias) ReadBiases(layer, queries, keys);
    if (options.output_bias) output_bias_ = layer.Vector("attn_output.bias", hidden);
    if (options.sinks) sinks_ = layer.Vector("attn_sinks.weight", shape_.heads);
    if (options.qk_norm) {
      query_norm_ = layer.Vector("attn_q_norm.weight", shape_.head_dim);
      key_norm_ = layer.Vector("attn_k_norm.weight", shape_.head_dim);
    }
    if (options.indexer_block > 0) ReadIndexer(layer, options.indexer_block);
    if (options.sliding_window) return;
    const double window = layer.file.Number("attention.sliding_window", 0);
    layer.file.Require(window == 0 || window >= layer.model.trained_context,
                       "sliding-window attention (%s is %g) is not supported",
                       layer.file.Key("attention.sliding_window"), window);
  }

  HeadSharding sharding() const override {
    return {"attention", shape_.heads, UnitsPerCut(output_, shape_.head_dim), group_size()};
  }

  void Emit(ProgramBuilder& builder, Interval heads, const op::Normed& input,
            const op::Sum& out) const override {
    const int dim = shape_.head_dim;
    const Interval kv_heads = {heads.begin / group_size(), (heads.end - 1) / group_size() + 1};
    const Interval queries = heads * query_dim_;
    const Interval keys = kv_heads * dim;
    const op::Rows projected =
        builder.Project(input,
                        {qkv_[0].CutRows(queries), qkv_[1].CutRows(keys), qkv_[2].CutRows(keys),
                         index_query_, index_key_},
                        builder.Vector(WeightSource::JoinColumns({biases_[0].CutColumns(queries),
                                                                  biases_[1].CutColumns(keys),
                                                                  biases_[2].CutColumns(keys)})));
    const int tables = 2 * kv_heads.size();
    const bool slides = sliding_window_ > 0;
    const bool is_normed = !query_norm_.empty();
    const op::Attention attention = {
        .head_dim = dim,
        .group_size = group_size(),
        .first_in_group = heads.begin % group_size(),
        .scale = shape_.scale,
        .epsilon = epsilon_,
        .rope = rope_.Place(builder),
        .queries = {projected, heads.size(), query_dim_, is_normed, builder.Vector(query_norm_)},
        .keys = {projected.From(queries.size()), kv_heads.size(), dim, is_normed,
                 builder.Vector(key_norm_)},
        .values = {projected.From(queries.size() + keys.size()), kv_heads.size(), dim},
        .cache = slides ? op::PagedCache() : builder.PagedCache("keys and values", tables, dim),
        .sliding_window =
            slides ? builder.SlidingWindow("keys and values", tables, dim, sliding_window_)
                   : op::History(),
        .sinks = builder.Vector(sinks_.CutColumns(heads)),
        .gates = query_dim_ > dim ? projected.From(dim) : op::Rows(),
        .indexer = EmitIndexKeys(builder, projected.From(queries.size() + 2 * keys.size())),
        .out = {heads.size() * dim},
        .is_output_used = !out.rows.empty()};
    builder.Emit(attention);
    if (!attention.is_output_used) return;
    // The bias must enter the all-reduce once.
    builder.Emit(op::Gemm{attention.out, builder.Matrix(output_.CutColumns(heads * dim)), out,
                          builder.Vector(heads.begin == 0 ? output_bias_ : TensorView())});
  }

 private:
  int group_size() const { return shape_.heads / shape_.kv_heads; }

  void ReadBiases(const LayerReader& layer, int queries, int keys) {
    if (layer.Has("attn_qkv.bias")) {
      const TensorView all = layer.Vector("attn_qkv.bias", queries + 2 * keys);
      const Interval key_part = {queries, queries + keys};
      biases_ = {all.CutColumns({0, queries}), all.CutColumns(key_part),
                 all.CutColumns(key_part + keys)};
      return;
    }
    biases_ = {layer.Vector("attn_q.bias", queries), layer.Vector("attn_k.bias", keys),
               layer.Vector("attn_v.bias", keys)};
    layer.file.RequireOfTensors(
        biases_[0].type == biases_[1].type && biases_[0].type == biases_[2].type,
        "the tensors %s differ in type", layer("attn_?.bias"));
  }

  void ReadIndexer(const LayerReader& layer, int block) {
    indexer_ = ReadIndexerShape(layer);
    index_block_ = block;
    layer.file.Require(indexer_.top_k % block == 0,
                       "%s is %d, which is no whole number of blocks of %d",
                       layer.file.Key("attention.indexer.top_k"), indexer_.top_k, block);
    const int dim = indexer_.head_dim;
    index_query_ = layer.Matrix("indexer.q_proj.weight", indexer_.heads * dim, layer.model.hidden);
    index_key_ = layer.Matrix("indexer.k_proj.weight", dim, layer.model.hidden);
    index_query_norm_ = layer.Vector("indexer.q_norm.weight", dim);
    index_key_norm_ = layer.Vector("indexer.k_norm.weight", dim);
  }

  // A block's key is the mean of its tokens'. The indexer has one key head, so it is not sharded.
  op::Indexer EmitIndexKeys(ProgramBuilder& builder, op::Rows projected) const {
    if (index_block_ == 0) return {};
    const int dim = indexer_.head_dim;
    const op::History keys =
        builder.History("open block", projected.From(indexer_.heads * dim), dim, index_block_);
    const op::Rows pooled = builder.Rows(dim);
    builder.Emit(op::PoolBlocks{.input = keys, .ratio = index_block_, .out = pooled});
    builder.Emit(op::SaveHistory{keys});
    return {.queries = {projected, indexer_.heads, dim, true, builder.Vector(index_query_norm_)},
            .key = {pooled, 1, dim, true, builder.Vector(index_key_norm_)},
            .cache = builder.PagedCache("index keys", 1, dim, index_block_),
            .top_k = indexer_.top_k / index_block_};
  }

  HeadShape shape_;
  int query_dim_;  // With the gate.
  int sliding_window_;
  float epsilon_;
  Rope rope_;
  std::array<TensorView, 3> qkv_, biases_;
  TensorView output_, output_bias_, sinks_, query_norm_, key_norm_;

  IndexerShape indexer_;
  int index_block_ = 0;
  TensorView index_query_, index_key_, index_query_norm_, index_key_norm_;
};

}  // namespace

std::shared_ptr<const Mixer> GroupedQueryAttention(const LayerReader& layer,
                                                   const AttentionOptions& options) {
  return std::make_shared<Gqa>(layer, options);
}

HeadShape ReadHeadShape(const LayerReader& layer, float scale) {
  ModelReader& file = layer.file;
  const int heads = file.Count("attention.head_count", kMaxHeads);
  const int kv_heads = file.Count("attention.head_count_kv", kMaxHeads, heads);
  file.Require(heads % kv_heads == 0, "%d heads cannot share %d KV heads evenly", heads, kv_heads);
  const int dim = file.HeadDim(layer.model.hidden);
  file.Within("attention.value_length", dim, dim, dim);
  file.RefuseOtherThan("attention.key_length_swa", dim);
  file.RefuseOtherThan("attention.value_length_swa", dim);
  if (scale == 0) scale = 1 / std::sqrt(static_cast<float>(dim));
  file.RefuseOtherThan("attention.scale", scale);
  return {heads, kv_heads, dim, scale};
}

IndexerShape ReadIndexerShape(const LayerReader& layer) {
  constexpr const char* kDimKey = "attention.indexer.key_length";
  ModelReader& file = layer.file;
  const IndexerShape shape = {file.Count("attention.indexer.head_count", kMaxHeads),
                              file.HeadWidth(kDimKey, kHeadDims),
                              file.Count("attention.indexer.top_k", kMaxWidth)};
  const int rotary_dim = layer.model.rope.rotary_dim();
  file.Require(shape.head_dim >= rotary_dim, "%s is %d, but RoPE turns %d values",
               file.Key(kDimKey), shape.head_dim, rotary_dim);
  return shape;
}

std::vector<int> ReadCompressRatios(ModelReader& file, const ModelSpec& model) {
  constexpr const char* kKey = "attention.compress_ratios";
  constexpr int kMostTokens = 1024;
  std::vector<int> ratios;
  for (const int64_t ratio : file.List<int64_t>(kKey, model.layers.size())) {
    const bool fits = ratio == 0 || (ratio >= 2 && ratio <= kMostTokens);
    file.Require(fits, "%s holds %d, but Yoke supports 0, and 2 to %d", file.Key(kKey), ratio,
                 kMostTokens);
    ratios.push_back(fits ? static_cast<int>(ratio) : 0);
  }
  return ratios;
}

int UnitsPerCut(const TensorView& matrix, int width) {
  return std::lcm(CutWeights(matrix.type), width) / width;
}

}  // namespace yoke

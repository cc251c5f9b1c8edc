#include "common/model/blocks/compressed_attention.h"

#include "common/model/blocks/attention.h"
#include "common/program/builder.h"

namespace yoke {
namespace {

constexpr int kMaxWindow = 4096;

// Pools each block of tokens into one entry.
struct Compressor {
  TensorView value, gate;
  TensorView gate_bias;  // A row for each position in the block.
  TensorView norm;

  static Compressor Read(const LayerReader& layer, const std::string& name, int ratio, int dim,
                         bool overlaps) {
    const int projected = overlaps ? 2 * dim : dim;
    return {layer.Matrix(name + "_kv.weight", projected, layer.model.hidden),
            layer.Matrix(name + "_gate.weight", projected, layer.model.hidden),
            layer.Matrix(name + "_ape.weight", ratio, projected),
            layer.Vector(name + "_norm.weight", dim)};
  }

  int width() const { return value.rows + gate.rows; }

  // Its projections start at column `first` of `blocks`.
  op::Heads Emit(ProgramBuilder& builder, const op::History& blocks, int first) const {
    const int dim = norm.columns;
    const op::Rows pooled = builder.Rows(dim);
    builder.Emit(op::PoolBlocks{blocks, first, gate_bias.rows, value.rows > dim,
                                builder.Vector(gate_bias), pooled});
    return {pooled, 1, dim, true, builder.Vector(norm)};
  }
};

class Compressed final : public Mixer {
 public:
  Compressed(const LayerReader& layer, int ratio, bool is_sparse)
      : shape_(ReadHeadShape(layer)),
        ratio_(ratio),
        window_(layer.file.Count("attention.sliding_window", kMaxWindow)),
        groups_(layer.file.Count("attention.output_group_count", shape_.heads)),
        output_rank_(layer.file.Width("attention.output_lora_rank")),
        epsilon_(layer.model.norm_epsilon),
        rope_(ReadLayerRope(layer, ratio)) {
    ModelReader& file = layer.file;
    file.Require(shape_.kv_heads == 1, "%s is %d, but must be 1",
                 file.Key("attention.head_count_kv"), shape_.kv_heads);
    file.Require(shape_.heads % groups_ == 0, "%s does not divide the %d heads",
                 file.Key("attention.output_group_count"), shape_.heads);
    const int hidden = layer.model.hidden;
    const int dim = shape_.head_dim;
    const int query_rank = file.Width("attention.q_lora_rank");
    query_down_ = layer.Matrix("attn_q_a.weight", query_rank, hidden);
    query_norm_ = layer.Vector("attn_q_a_norm.weight", query_rank);
    query_up_ = layer.Matrix("attn_q_b.weight", shape_.heads * dim, query_rank);
    kv_ = layer.Matrix("attn_kv.weight", dim, hidden);
    kv_norm_ = layer.Vector("attn_kv_a_norm.weight", dim);
    sinks_ = layer.Vector("attn_sinks.weight", shape_.heads);
    output_down_ =
        file.Matrices(layer("attn_output_a.weight"), groups_, output_rank_, group_heads() * dim);
    output_up_ = layer.Matrix("attn_output_b.weight", hidden, groups_ * output_rank_);
    indexer_ = ReadIndexerShape(layer);
    if (ratio > 0) compressor_ = Compressor::Read(layer, "attn_compressor", ratio, dim, is_sparse);
    if (!is_sparse) return;
    index_compressor_ =
        Compressor::Read(layer, "indexer_compressor", ratio, indexer_.head_dim, true);
    index_query_ =
        layer.Matrix("indexer.attn_q_b.weight", indexer_.heads * indexer_.head_dim, query_rank);
    index_weights_ = layer.Matrix("indexer.proj.weight", indexer_.heads, hidden);
  }

  // The one KV head, the compressors and the indexer are repeated on each rank.
  HeadSharding sharding() const override {
    return {"compressed attention", shape_.heads,
            group_heads() * UnitsPerCut(output_up_, output_rank_)};
  }

  void Emit(ProgramBuilder& builder, Interval heads, const op::Normed& input,
            const op::Sum& out) const override {
    const int dim = shape_.head_dim;
    const Interval groups = {heads.begin / group_heads(), heads.end / group_heads()};
    const op::Rows low = builder.Project(input, {query_down_});
    const op::Rows keys =
        builder.Project(input, {kv_, compressor_.value, compressor_.gate, index_compressor_.value,
                                index_compressor_.gate, index_weights_});
    const op::Rows queries = builder.Project({low, builder.Vector(query_norm_), epsilon_},
                                             {query_up_.CutRows(heads * dim), index_query_});
    op::Attention attention = {.head_dim = dim,
                               .group_size = heads.size(),
                               .scale = shape_.scale,
                               .epsilon = epsilon_,
                               .rope = rope_.Place(builder),
                               .queries = {queries, heads.size(), dim, true},
                               .window = builder.History("window", keys, dim, window_),
                               .window_norm = builder.Vector(kv_norm_),
                               .sinks = builder.Vector(sinks_.CutColumns(heads)),
                               .out = {group_heads() * dim, groups.size()},
                               .is_output_used = !out.rows.empty()};
    attention.rope.is_at_end = true;
    if (ratio_ > 0) EmitEntries(builder, keys.From(dim), attention);
    builder.Emit(attention);
    if (attention.is_output_used) EmitOutput(builder, attention.out, groups, out);
  }

 private:
  // YaRN applies only where there are entries, and without its magnitude.
  static Rope ReadLayerRope(const LayerReader& layer, int ratio) {
    const int rotary_dim = layer.model.rope.rotary_dim();
    const double base = layer.file.Positive("attention.compress_rope_freq_base");
    const Rope rope = ratio > 0 ? ReadScaledRope(layer.file, rotary_dim, base)
                                : PlainRope(rotary_dim, ReadRopeBase(layer.file));
    return {.frequencies = rope.frequencies, .pairs = RopePairs::kAdjacent};
  }

  int group_heads() const { return shape_.heads / groups_; }

  void EmitEntries(ProgramBuilder& builder, op::Rows projected, op::Attention& attention) const {
    const bool is_sparse = !index_query_.empty();
    const op::History blocks =
        builder.History("open blocks", projected, compressor_.width() + index_compressor_.width(),
                        is_sparse ? 2 * ratio_ : ratio_);
    attention.keys = compressor_.Emit(builder, blocks, 0);
    attention.cache = builder.PagedCache("entries", 1, shape_.head_dim, ratio_);
    if (is_sparse) {
      const op::Rows queries =
          attention.queries.rows.From(attention.queries.count * shape_.head_dim);
      attention.indexer = {.queries = {queries, indexer_.heads, indexer_.head_dim},
                           .weights = projected.From(blocks.width),
                           .key = index_compressor_.Emit(builder, blocks, compressor_.width()),
                           .cache = builder.PagedCache("index keys", 1, indexer_.head_dim, ratio_),
                           .top_k = indexer_.top_k};
    }
    builder.Emit(op::SaveHistory{blocks});
  }

  // Each group of heads goes through a low-rank matrix of its own.
  void EmitOutput(ProgramBuilder& builder, op::Packed results, Interval groups,
                  const op::Sum& out) const {
    const op::Rows low = builder.Rows(groups.size() * output_rank_);
    op::BatchedGemm down = {.input = results, .out = low};
    for (int group = groups.begin; group < groups.end; ++group) {
      down.matrices.push_back(
          builder.Matrix(output_down_.CutRows(Interval{group, group + 1} * output_rank_)));
    }
    builder.Emit(std::move(down));
    const op::Packed joined = {low.width};
    builder.Emit(op::Pack{.input = low, .width = low.width, .out = joined});
    builder.Emit(
        op::Gemm{joined, builder.Matrix(output_up_.CutColumns(groups * output_rank_)), out});
  }

  HeadShape shape_;
  int ratio_;
  int window_;
  int groups_;  // Of heads, for the output projection.
  int output_rank_;
  float epsilon_;
  Rope rope_;
  TensorView query_down_, query_norm_, query_up_, kv_, kv_norm_, sinks_;
  TensorView output_down_, output_up_;  // The first stacks a matrix for each group.
  Compressor compressor_, index_compressor_;
  IndexerShape indexer_;
  TensorView index_query_, index_weights_;
};

}  // namespace

std::shared_ptr<const Mixer> CompressedAttention(const LayerReader& layer, int ratio,
                                                 bool is_sparse) {
  return std::make_shared<Compressed>(layer, ratio, is_sparse);
}

}  // namespace yoke

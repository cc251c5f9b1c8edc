#include "common/model/blocks/compressed_attention.h"

#include "common/model/blocks/attention.h"

namespace yoke {
namespace {

constexpr int kMaxWindow = 4096;

// Pools each block of tokens into one entry.
struct Compressor {
  TensorView value, gate;
  TensorView gate_bias;  // A row for each position in the block.
  TensorView norm;

  static Compressor Read(const LayerReader& part, int ratio, int dim, bool overlaps) {
    const int projected = overlaps ? 2 * dim : dim;
    return {part.Matrix("kv.weight", projected, part.model.hidden),
            part.Matrix("gate.weight", projected, part.model.hidden),
            part.Matrix("ape.weight", ratio, projected), part.Vector("norm.weight", dim)};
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

// YaRN applies only where there are entries, and without its magnitude.
Rope ReadLayerRope(const LayerReader& layer, int ratio) {
  const int rotary_dim = layer.model.rope.rotary_dim();
  const double base = layer.file.Positive("attention.compress_rope_freq_base");
  return ratio > 0 ? Rope{ReadScaledRope(layer.file, rotary_dim, base).frequencies}
                   : PlainRope(rotary_dim, ReadRopeBase(layer.file));
}

// The output projection, in which each group of heads goes through a low-rank matrix of its own.
struct GroupedOutput {
  int groups, rank;
  TensorView down, up;  // The first stacks a matrix for each group.

  static GroupedOutput Read(const LayerReader& layer, const HeadShape& shape) {
    constexpr const char* kGroupsKey = "attention.output_group_count";
    ModelReader& file = layer.file;
    const int groups = file.Count(kGroupsKey, shape.heads);
    const int rank = file.Width("attention.output_lora_rank");
    file.Require(shape.heads % groups == 0, "%s does not divide the %d heads", file.Key(kGroupsKey),
                 shape.heads);
    const int width = shape.heads / groups * shape.head_dim;
    const std::string down = layer("attn_output_a.weight");
    return {groups, rank,
            file.ShapeOf(down).size() == 3 ? file.Read(down, {groups, rank, width})
                                           : file.Read(down, {int64_t{groups} * rank, width}),
            layer.Matrix("attn_output_b.weight", layer.model.hidden, groups * rank)};
  }

  void Emit(ProgramBuilder& builder, op::Packed heads, Interval own, const op::Sum& out) const {
    const op::Rows low = builder.Rows(own.size() * rank);
    op::BatchedGemm gemm = {.input = heads, .out = low};
    for (int group = own.begin; group < own.end; ++group) {
      gemm.matrices.push_back(builder.Matrix(down.CutRows(Interval{group, group + 1} * rank)));
    }
    builder.Emit(std::move(gemm));
    const op::Packed joined = {low.width};
    builder.Emit(op::Pack{.input = low, .width = low.width, .out = joined});
    builder.Emit(op::Gemm{joined, builder.Matrix(up.CutColumns(own * rank)), out});
  }
};

}  // namespace

// The one KV head, the compressors and the indexer are repeated on each rank.
Mixer CompressedAttention(const LayerReader& layer, int ratio, bool is_sparse) {
  ModelReader& file = layer.file;
  const HeadShape shape = ReadHeadShape(layer, {.has_values = false});
  file.Require(shape.kv_heads == 1, "%s is %d, but must be 1", file.Key("attention.head_count_kv"),
               shape.kv_heads);
  const int window = file.Count("attention.sliding_window", kMaxWindow);
  const int hidden = layer.model.hidden;
  const int dim = shape.head_dim;
  const int query_rank = file.Width("attention.q_lora_rank");
  const TensorView query_down = layer.Matrix("attn_q_a.weight", query_rank, hidden);
  const TensorView query_norm = layer.Vector("attn_q_a_norm.weight", query_rank);
  const TensorView query_up = layer.Matrix("attn_q_b.weight", shape.heads * dim, query_rank);
  const TensorView kv = layer.Matrix("attn_kv.weight", dim, hidden);
  const TensorView kv_norm = layer.Vector("attn_kv_a_norm.weight", dim);
  const TensorView sinks = layer.Vector("attn_sinks.weight", shape.heads);
  const GroupedOutput output = GroupedOutput::Read(layer, shape);
  const int group_heads = shape.heads / output.groups;
  const IndexerShape indexer = ReadIndexerShape(layer);
  Compressor entries, index_keys;
  TensorView index_query, index_weights;
  if (ratio > 0) {
    entries = Compressor::Read(layer.Under(layer("attn_compressor_")), ratio, dim, is_sparse);
  }
  if (is_sparse) {
    index_keys =
        Compressor::Read(layer.Under(layer("indexer_compressor_")), ratio, indexer.head_dim, true);
    index_query =
        layer.Matrix("indexer.attn_q_b.weight", indexer.heads * indexer.head_dim, query_rank);
    index_weights = layer.Matrix("indexer.proj.weight", indexer.heads, hidden);
  }

  const auto emit = [=, rope = ReadLayerRope(layer, ratio), epsilon = layer.model.norm_epsilon](
                        ProgramBuilder& builder, Interval heads, const op::Normed& input,
                        const op::Sum& out) {
    const Interval groups = {heads.begin / group_heads, heads.end / group_heads};
    const op::Rows low = builder.Project(input, {query_down});
    const op::Rows keys = builder.Project(
        input, {kv, entries.value, entries.gate, index_keys.value, index_keys.gate, index_weights});
    const op::Rows queries = builder.Project({low, builder.Vector(query_norm), epsilon},
                                             {query_up.CutRows(heads * dim), index_query});
    op::Attention attention = {.head_dim = dim,
                               .group_size = heads.size(),
                               .scale = shape.scale,
                               .epsilon = epsilon,
                               .rope = rope.Place(builder, RopePairs::kAdjacent),
                               .queries = {queries, heads.size(), dim, true},
                               .window = builder.History("window", keys, dim, window),
                               .window_norm = builder.Vector(kv_norm),
                               .sinks = builder.Vector(sinks.CutColumns(heads)),
                               .out = {group_heads * dim, groups.size()},
                               .is_output_used = !out.rows.empty()};
    attention.rope.is_at_end = true;
    if (ratio > 0) {
      const op::History blocks =
          builder.History("open blocks", keys.From(dim), entries.width() + index_keys.width(),
                          is_sparse ? 2 * ratio : ratio);
      attention.keys = entries.Emit(builder, blocks, 0);
      attention.cache = builder.PagedCache("entries", 1, dim, ratio);
      if (is_sparse) {
        attention.indexer = {
            .queries = {queries.From(heads.size() * dim), indexer.heads, indexer.head_dim},
            .weights = blocks.rows.From(blocks.width),
            .key = index_keys.Emit(builder, blocks, entries.width()),
            .cache = builder.PagedCache("index keys", 1, indexer.head_dim, ratio),
            .top_k = indexer.top_k};
      }
      builder.Emit(op::SaveHistory{blocks});
    }
    builder.Emit(attention);
    if (attention.is_output_used) output.Emit(builder, attention.out, groups, out);
  };
  const int cut = group_heads * UnitsPerCut(output.up, output.rank);
  return {.kind = "compressed attention", .heads = shape.heads, .cut = cut, .emit = emit};
}

}  // namespace yoke

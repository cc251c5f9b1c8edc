#include "common/model/blocks/compressed_attention.h"

#include "common/model/blocks/attention.h"

namespace yoke {
namespace {

constexpr int kMaxWindow = 4096;
constexpr const char* kEntries = "entries";
constexpr const char* kIndexKeys = "index keys";

// Pools each block of tokens into one entry.
struct Compressor {
  int ratio = 0;
  TensorView value, gate, norm;
  TensorView gate_bias;          // A row for each position in the block.
  std::vector<float> zero_bias;  // Stands in for that.

  static Compressor Read(const LayerReader& part, const CompressionOptions& options, int dim) {
    const int projected = options.overlaps ? 2 * dim : dim;
    Compressor result = {.ratio = options.ratio,
                         .value = part.Matrix("kv.weight", projected, part.model.hidden),
                         .norm = part.Vector("norm.weight", dim)};
    if (options.ratio == 1) return result;
    result.gate = part.Matrix("gate.weight", projected, part.model.hidden);
    if (options.source) {
      result.zero_bias.resize(size_t{1} * options.ratio * projected);
    } else {
      result.gate_bias = part.Matrix("ape.weight", options.ratio, projected);
    }
    return result;
  }

  int width() const { return value.rows + gate.rows; }

  // Its projections start at column `first` of `blocks`.
  op::Heads Emit(ProgramBuilder& builder, const op::History& blocks, int first) const {
    const int dim = norm.columns;
    const op::Rows pooled = builder.Rows(dim);
    const op::Vector bias =
        zero_bias.empty() ? builder.Vector(gate_bias) : builder.Constants(zero_bias);
    builder.Emit(op::PoolBlocks{blocks, first, ratio, value.rows > dim, bias, pooled});
    return {pooled, 1, dim, true, builder.Vector(norm)};
  }
};

// Entries that a run of layers reads. The newest, and its index key, travel with the residual, so
// that a rank which lacks the source layer can keep caches of its own.
struct SharedEntries {
  CompressionOptions options;
  IndexerShape indexer;
  op::Rows entry, index_key, choice;
  TensorView key_matrix, key_norm;  // Only in the source.

  static SharedEntries Read(const LayerReader& layer, const CompressionOptions& options, int dim) {
    SharedEntries shared = {options, ReadIndexerShape(layer), layer.model.Carried(kEntries),
                            layer.model.Carried(kIndexKeys), layer.model.Carried(kCarriedChoice)};
    if (options.source != layer.index) return shared;
    shared.key_matrix = layer.Matrix("indexer.attn_k.weight", shared.indexer.head_dim, dim);
    shared.key_norm = layer.Vector("indexer.k_norm.weight", shared.indexer.head_dim);
    return shared;
  }

  // In the source, `attention.keys` are the pooled blocks. Its attention then finishes the carried
  // rows in place, and later layers store them as they are.
  void Emit(ProgramBuilder& builder, op::Attention& attention) const {
    const bool is_source = !key_matrix.empty();
    if (is_source) {
      const op::Normed normed = {attention.keys.rows, attention.keys.norm, attention.epsilon};
      builder.Emit(op::RmsNorm{normed, entry});
      builder.Emit(op::NormGemm{normed, {builder.Matrix(key_matrix)}, index_key});
    }
    const auto share = [&](const char* name, op::Heads heads, op::Heads& written) {
      const auto [cache, writes] =
          builder.ShareCache(*options.source, name, heads.stride, options.ratio);
      if (writes) written = heads;
      return cache;
    };
    attention.cache =
        share(kEntries, {entry, 1, attention.head_dim, false, {}, is_source}, attention.keys);
    op::Indexer& search = attention.indexer;
    search.top_k = indexer.top_k;
    search.kept = choice;
    search.cache.ratio = options.ratio;
    if (!options.chooses) return;
    search.cache =
        share(kIndexKeys,
              {index_key, 1, indexer.head_dim, is_source, builder.Vector(key_norm), is_source},
              search.key);
    search.candidates = options.candidates;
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
    builder.Emit(op::BatchedGemm{heads, builder.Stack(down, own, rank), low});
    const op::Packed joined = {low.width};
    builder.Emit(op::Pack{.input = low, .width = low.width, .out = joined});
    builder.Emit(op::Gemm{joined, builder.Matrix(up.CutColumns(own * rank)), out});
  }
};

}  // namespace

void CarrySharedEntries(ModelReader& file, ModelSpec& model) {
  const IndexerShape indexer = ReadIndexerShape({file, model});
  model.Carry(kEntries, file.HeadDim(model.hidden));
  model.Carry(kIndexKeys, indexer.head_dim);
  model.Carry(kCarriedChoice, indexer.top_k);
}

// The one KV head, the compressors and the indexer are repeated on each rank.
Mixer CompressedAttention(const LayerReader& layer, const CompressionOptions& options) {
  ModelReader& file = layer.file;
  const HeadShape shape = ReadHeadShape(layer, {.has_values = false});
  file.Require(shape.kv_heads == 1, "%s is %d, but must be 1", file.Key("attention.head_count_kv"),
               shape.kv_heads);
  const int window = file.Count("attention.sliding_window", kMaxWindow);
  const int hidden = layer.model.hidden;
  const int dim = shape.head_dim;
  const int ratio = options.ratio;
  const bool chooses = options.overlaps || options.chooses;
  const IndexerShape indexer = ReadIndexerShape(layer);
  const LowRankQueries query =
      LowRankQueries::Read(layer, shape.heads * dim, chooses ? &indexer : nullptr);
  const TensorView kv = layer.Matrix("attn_kv.weight", dim, hidden);
  const TensorView kv_norm = layer.Vector("attn_kv_a_norm.weight", dim);
  const TensorView sinks = layer.Vector("attn_sinks.weight", shape.heads);
  const GroupedOutput output = GroupedOutput::Read(layer, shape);
  const int group_heads = shape.heads / output.groups;
  Compressor entries, index_keys;
  if (ratio > 0 && options.source.value_or(layer.index) == layer.index) {
    entries = Compressor::Read(layer.Under(layer("attn_compressor_")), options, dim);
  }
  if (options.overlaps) {
    index_keys =
        Compressor::Read(layer.Under(layer("indexer_compressor_")), options, indexer.head_dim);
  }
  const SharedEntries shared =
      options.source ? SharedEntries::Read(layer, options, dim) : SharedEntries();

  const auto emit = [=, rope = ReadLayerRope(layer, ratio), epsilon = layer.model.norm_epsilon](
                        ProgramBuilder& builder, Interval heads, const op::Normed& input,
                        const op::Sum& out) {
    const Interval groups = {heads.begin / group_heads, heads.end / group_heads};
    const op::Rows low = builder.Project(input, {query.down});
    const op::Rows keys = builder.Project(input, {kv, entries.value, entries.gate, index_keys.value,
                                                  index_keys.gate, query.index_weights});
    const op::Rows queries = builder.Project({low, builder.Vector(query.norm), epsilon},
                                             {query.up.CutRows(heads * dim), query.index_up});
    op::Attention attention = {.head_dim = dim,
                               .group_size = heads.size(),
                               .scale = shape.scale,
                               .epsilon = epsilon,
                               .rope = rope.Place(builder, RopePairs::kAdjacent),
                               .queries = {queries, heads.size(), dim, options.norms_queries},
                               .window = builder.History("window", keys, dim, window),
                               .window_norm = builder.Vector(kv_norm),
                               .sinks = builder.Vector(sinks.CutColumns(heads)),
                               .out = {group_heads * dim, groups.size()},
                               .is_output_used = !out.rows.empty()};
    attention.rope.is_at_end = true;
    const int pooled_width = entries.width() + index_keys.width();
    if (chooses) {
      attention.indexer = {
          .queries = {queries.From(heads.size() * dim), indexer.heads, indexer.head_dim},
          .weights = keys.From(dim + pooled_width),
          .top_k = indexer.top_k};
    }
    if (pooled_width > 0) {
      const op::History blocks = builder.History("open blocks", keys.From(dim), pooled_width,
                                                 options.overlaps ? 2 * ratio : ratio);
      attention.keys = entries.Emit(builder, blocks, 0);
      if (!options.source) attention.cache = builder.PagedCache(kEntries, 1, dim, ratio);
      if (options.overlaps) {
        attention.indexer.key = index_keys.Emit(builder, blocks, entries.width());
        attention.indexer.cache = builder.PagedCache(kIndexKeys, 1, indexer.head_dim, ratio);
      }
      builder.Emit(op::SaveHistory{blocks});
    }
    if (options.source) shared.Emit(builder, attention);
    builder.Emit(attention);
    if (attention.is_output_used) output.Emit(builder, attention.out, groups, out);
  };
  const int cut = group_heads * UnitsPerCut(output.up, output.rank);
  return {.kind = "compressed attention", .heads = shape.heads, .cut = cut, .emit = emit};
}

}  // namespace yoke

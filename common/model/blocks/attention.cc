#include "common/model/blocks/attention.h"

#include <cmath>
#include <numeric>

namespace yoke {
namespace {

constexpr std::string_view kCache = "keys and values";

// For queries, keys and values, of which some files join the biases as they do the matrices.
std::array<TensorView, 3> ReadQkvBiases(const LayerReader& layer, int queries, int keys,
                                        int values) {
  if (layer.Has("attn_qkv.bias")) {
    const TensorView all = layer.Vector("attn_qkv.bias", queries + keys + values);
    return {all.CutColumns({0, queries}), all.CutColumns({queries, queries + keys}),
            all.CutColumns(Interval{0, values} + queries + keys)};
  }
  const std::array biases = {layer.Vector("attn_q.bias", queries),
                             layer.Vector("attn_k.bias", keys),
                             layer.Vector("attn_v.bias", values)};
  layer.file.RequireOfTensors(biases[0].type == biases[1].type && biases[0].type == biases[2].type,
                              "the tensors %s differ in type", layer("attn_?.bias"));
  return biases;
}

// Chooses among blocks of tokens by the means of their keys. It has one key head, so each rank runs
// all of it.
struct BlockIndexer {
  IndexerShape shape;
  int block = 0;
  TensorView query, key, query_norm, key_norm;

  static BlockIndexer Read(const LayerReader& layer, int block) {
    if (block == 0) return {};
    const IndexerShape shape = ReadIndexerShape(layer, block);
    return {shape,
            block,
            layer.Matrix("indexer.q_proj.weight", shape.heads * shape.head_dim, layer.model.hidden),
            layer.Matrix("indexer.k_proj.weight", shape.head_dim, layer.model.hidden),
            layer.Vector("indexer.q_norm.weight", shape.head_dim),
            layer.Vector("indexer.k_norm.weight", shape.head_dim)};
  }

  op::Indexer Emit(ProgramBuilder& builder, op::Rows projected) const {
    if (block == 0) return {};
    const int dim = shape.head_dim;
    const op::History keys = builder.History("open block", projected.From(query.rows), dim, block);
    const op::Rows pooled = builder.Rows(dim);
    builder.Emit(op::PoolBlocks{.input = keys, .ratio = block, .out = pooled});
    builder.Emit(op::SaveHistory{keys});
    return {.queries = {projected, shape.heads, dim, true, builder.Vector(query_norm)},
            .key = {pooled, 1, dim, true, builder.Vector(key_norm)},
            .cache = builder.PagedCache("index keys", 1, dim, block),
            .top_k = shape.top_k};
  }
};

void RefuseSlidingWindow(const LayerReader& layer) {
  const double window = layer.file.Number("attention.sliding_window", 0);
  layer.file.Require(window == 0 || window >= layer.model.trained_context,
                     "sliding-window attention (%s is %g) is not supported",
                     layer.file.Key("attention.sliding_window"), window);
}

}  // namespace

Mixer GroupedQueryAttention(const LayerReader& layer, const AttentionOptions& options) {
  const auto [all_heads, all_kv_heads, dim, value_dim, scale] = ReadHeadShape(layer, options);
  const int group = all_heads / all_kv_heads;
  const int query_dim = options.output_gate ? dim + value_dim : dim;
  const int query_rows = all_heads * query_dim;
  const int key_rows = all_kv_heads * dim;
  const int value_rows = all_kv_heads * value_dim;
  const int hidden = layer.model.hidden;
  const auto vector_if = [&](bool is_there, const char* name, int size) {
    return is_there ? layer.Vector(name, size) : TensorView();
  };
  const auto qkv =
      layer.Matrices("attn_qkv.weight",
                     {{"attn_q.weight", query_rows},
                      {"attn_k.weight", key_rows},
                      {options.has_values ? "attn_v.weight" : "attn_k.weight", value_rows}},
                     hidden);
  const TensorView output = layer.Matrix("attn_output.weight", hidden, all_heads * value_dim);
  // An indexer's projections join these, and have no place for a bias.
  const bool has_biases =
      options.indexer_block == 0 &&
      (layer.Has("attn_q.bias") || layer.Has("attn_k.bias") || layer.Has("attn_qkv.bias"));
  const auto biases = has_biases ? ReadQkvBiases(layer, query_rows, key_rows, value_rows)
                                 : std::array<TensorView, 3>();
  const TensorView output_bias =
      vector_if(layer.Has("attn_output.bias"), "attn_output.bias", hidden);
  const TensorView sinks = vector_if(options.sinks, "attn_sinks.weight", all_heads);
  const TensorView query_norm = vector_if(options.qk_norm, "attn_q_norm.weight", dim);
  const TensorView key_norm = vector_if(options.qk_norm, "attn_k_norm.weight", dim);
  const BlockIndexer indexer = BlockIndexer::Read(layer, options.indexer_block);
  if (!options.sliding_window) RefuseSlidingWindow(layer);
  const int window = options.sliding_window.value_or(0);
  const Rope rope = options.rope.value_or(layer.model.rope);
  layer.file.Require(rope.rotary_dim() <= dim, "layer %d has heads of %d, but RoPE turns %d values",
                     layer.index, dim, rope.rotary_dim());

  const auto emit = [=, epsilon = layer.model.norm_epsilon](ProgramBuilder& builder, Interval heads,
                                                            const op::Normed& input,
                                                            const op::Sum& out) {
    const Interval kv_heads = {heads.begin / group, (heads.end - 1) / group + 1};
    const Interval queries = heads * query_dim;
    const Interval keys = kv_heads * dim;
    const Interval values = kv_heads * value_dim;
    const op::Rows projected = builder.Project(
        input,
        {qkv[0].CutRows(queries), qkv[1].CutRows(keys), qkv[2].CutRows(values), indexer.query,
         indexer.key},
        builder.Vector(WeightSource::Join(
            Axis::kColumns, {biases[0].CutColumns(queries), biases[1].CutColumns(keys),
                             biases[2].CutColumns(values)})));
    const int tables = 2 * kv_heads.size();
    const op::Attention attention = {
        .head_dim = dim,
        .group_size = group,
        .first_in_group = heads.begin % group,
        .scale = scale,
        .epsilon = epsilon,
        .rope = rope.Place(builder, options.rope_pairs),
        .queries = {projected, heads.size(), query_dim, options.qk_norm,
                    builder.Vector(query_norm)},
        .keys = {projected.From(queries.size()), kv_heads.size(), dim, options.qk_norm,
                 builder.Vector(key_norm)},
        .values = {projected.From(queries.size() + keys.size()), kv_heads.size(), value_dim,
                   options.value_norm},
        .cache = window > 0 ? op::PagedCache() : builder.PagedCache(kCache, tables, dim),
        .sliding_window =
            window > 0 ? builder.SlidingWindow(kCache, tables, dim, window) : op::History(),
        .sinks = builder.Vector(sinks.CutColumns(heads)),
        .gates = options.output_gate ? projected.From(dim) : op::Rows(),
        .indexer =
            indexer.Emit(builder, projected.From(queries.size() + keys.size() + values.size())),
        .out = {heads.size() * value_dim},
        .is_output_used = !out.rows.empty()};
    // The fused kernel keeps each head's keys beside its values, and the others all keys first.
    builder.NoteShard(kCache, {{kv_heads}, attention.IsFused() ? 1 : 2 * std::max(window, 1)});
    builder.Emit(attention);
    if (!attention.is_output_used) return;
    // The bias must enter the all-reduce once.
    builder.Emit(
        op::Gemm{attention.out, builder.Matrix(output.CutColumns(heads * value_dim)), out,
                 builder.Vector(heads.begin == 0 ? output_bias : TensorView(), out.scale)});
  };
  return {"attention", all_heads, UnitsPerCut(output, value_dim), group, emit};
}

HeadShape ReadHeadShape(const LayerReader& layer, const AttentionOptions& options) {
  ModelReader& file = layer.file;
  const int heads = file.Within("attention.head_count", 1, kMaxHeads, {}, layer.index);
  const int kv_heads = file.Within("attention.head_count_kv", 1, kMaxHeads, heads, layer.index);
  file.Require(heads % kv_heads == 0, "%d heads cannot share %d KV heads evenly", heads, kv_heads);
  // Sliding-window layers may have sizes of their own.
  const auto key = [&](const std::string& usual) {
    return options.sliding_window > 0 && file.Has(usual + "_swa") ? usual + "_swa" : usual;
  };
  const int dim = file.HeadWidth(key("attention.key_length"), kSparseHeadDims,
                                 file.HeadDim(layer.model.hidden));
  const std::string value_key = key("attention.value_length");
  const int value_dim = file.Has(value_key) ? file.Width(value_key) : dim;
  file.Within(value_key, options.has_values ? 1 : dim, dim, dim);
  const float scale = options.scale != 0 ? options.scale : 1 / std::sqrt(static_cast<float>(dim));
  file.RefuseOtherThan("attention.scale", scale);
  return {heads, kv_heads, dim, value_dim, scale};
}

IndexerShape ReadIndexerShape(const LayerReader& layer, int block) {
  constexpr const char* kTopKey = "attention.indexer.top_k";
  constexpr const char* kDimKey = "attention.indexer.key_length";
  ModelReader& file = layer.file;
  const int top_k = file.Count(kTopKey, kMaxWidth);
  file.Require(top_k % block == 0, "%s is %d, which is no whole number of blocks of %d",
               file.Key(kTopKey), top_k, block);
  const IndexerShape shape = {file.Count("attention.indexer.head_count", kMaxHeads),
                              file.HeadWidth(kDimKey, kHeadDims), top_k / block};
  const int rotary_dim = layer.model.rope.rotary_dim();
  file.Require(shape.head_dim >= rotary_dim, "%s is %d, but RoPE turns %d values",
               file.Key(kDimKey), shape.head_dim, rotary_dim);
  return shape;
}

LowRankQueries LowRankQueries::Read(const LayerReader& layer, int width,
                                    const IndexerShape* indexer) {
  const int rank = layer.file.Width("attention.q_lora_rank");
  LowRankQueries queries = {layer.Matrix("attn_q_a.weight", rank, layer.model.hidden),
                            layer.Vector("attn_q_a_norm.weight", rank),
                            layer.Matrix("attn_q_b.weight", width, rank)};
  if (indexer == nullptr) return queries;
  queries.index_up =
      layer.Matrix("indexer.attn_q_b.weight", indexer->heads * indexer->head_dim, rank);
  queries.index_weights = layer.Matrix("indexer.proj.weight", indexer->heads, layer.model.hidden);
  return queries;
}

std::vector<int> ReadCompressRatios(ModelReader& file, const ModelSpec& model, int least) {
  constexpr const char* kKey = "attention.compress_ratios";
  constexpr int kMostTokens = 1024;
  std::vector<int> ratios;
  for (const int64_t ratio : file.List<int64_t>(kKey, model.layers.size())) {
    const bool fits = ratio == 0 || (ratio >= least && ratio <= kMostTokens);
    file.Require(fits, "%s holds %d, but Yoke supports 0, and %d to %d", file.Key(kKey), ratio,
                 least, kMostTokens);
    ratios.push_back(fits ? static_cast<int>(ratio) : 0);
  }
  return ratios;
}

int UnitsPerCut(const TensorView& matrix, int width) {
  return std::lcm(CutWeights(matrix.type), width) / width;
}

}  // namespace yoke

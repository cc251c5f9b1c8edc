#include "common/model/blocks/latent_attention.h"

#include <cmath>

#include "common/model/blocks/attention.h"

namespace yoke {
namespace {

// A block's key is the mean of its tokens' normed keys, under a softmax of gates for each channel.
struct PooledKeys {
  TensorView key, gate, gate_bias, norm, norm_bias;
  float epsilon = 0;

  static PooledKeys Read(const LayerReader& layer, int dim, int block) {
    return {layer.Matrix("indexer.attn_k.weight", dim, layer.model.hidden),
            layer.Matrix("indexer_compressor_gate.weight", dim, layer.model.hidden),
            layer.Matrix("indexer_compressor_ape.weight", block, dim),
            layer.Vector("indexer.k_norm.weight", dim),
            layer.Vector("indexer.k_norm.bias", dim),
            static_cast<float>(layer.file.Positive("attention.layer_norm_epsilon", 1e-6))};
  }

  // `projected` starts with the key and the gates.
  void Emit(ProgramBuilder& builder, op::Rows projected, op::Indexer& indexer) const {
    const int dim = key.rows;
    const int block = gate_bias.rows;
    const op::History open = builder.History("open block", projected, 2 * dim, block);
    indexer.key = {builder.Rows(dim), 1, dim};
    indexer.cache = builder.PagedCache("index keys", 1, dim, block);
    builder.Emit(op::LayerNormInPlace{projected, dim, builder.Vector(norm),
                                      builder.Vector(norm_bias), epsilon});
    builder.Emit(
        op::PoolBlocks{open, 0, block, false, builder.Vector(gate_bias), indexer.key.rows});
    builder.Emit(op::SaveHistory{open});
  }
};

}  // namespace

int ReadIndexerBlock(ModelReader& file) {
  constexpr const char* kTailKey = "attention.indexer.kpool_select_tail";
  file.Require(file.Flag(kTailKey, true),
               "%s is false, which leaves the first tokens nothing to attend to",
               file.Key(kTailKey));
  return file.Within("attention.indexer.kpool", 2, kPageTokens);
}

// The latents and the indexer are repeated on each rank.
Mixer LatentAttention(const LayerReader& layer, bool has_indexer) {
  ModelReader& file = layer.file;
  const int all_heads = file.Count("attention.head_count", kMaxHeads);
  const int latent = file.HeadWidth("attention.kv_lora_rank", kSparseHeadDims);
  const int key_dim = file.Width("attention.key_length_mla");
  const int value_dim = file.Width("attention.value_length_mla");
  const float scale = 1 / std::sqrt(static_cast<float>(key_dim));
  file.Within("attention.key_length", latent, latent, latent);
  file.Within("attention.value_length", latent, latent, latent);
  file.RefuseOtherThan("attention.scale", scale);
  const int block = ReadIndexerBlock(file);
  const IndexerShape indexer = ReadIndexerShape(layer, block);
  // A layer that reuses a choice may still have an indexer's tensors.
  const bool reads_indexer = has_indexer || layer.Has("indexer.attn_k.weight");
  const LowRankQueries queries =
      LowRankQueries::Read(layer, all_heads * key_dim, reads_indexer ? &indexer : nullptr);
  const PooledKeys index_keys =
      reads_indexer ? PooledKeys::Read(layer, indexer.head_dim, block) : PooledKeys();
  const TensorView down = layer.Matrix("attn_kv_a_mqa.weight", latent, layer.model.hidden);
  const TensorView norm = layer.Vector("attn_kv_a_norm.weight", latent);
  const TensorView keys = file.Read(layer("attn_k_b.weight"), {all_heads, latent, key_dim});
  const TensorView values = file.Read(layer("attn_v_b.weight"), {all_heads, value_dim, latent});
  const TensorView output =
      layer.Matrix("attn_output.weight", layer.model.hidden, all_heads * value_dim);

  const auto emit = [=, epsilon = layer.model.norm_epsilon,
                     choice = layer.model.Carried(kCarriedChoice)](
                        ProgramBuilder& builder, Interval heads, const op::Normed& input,
                        const op::Sum& out) {
    const op::Rows projected =
        has_indexer
            ? builder.Project(input, {down, index_keys.key, index_keys.gate, queries.index_weights})
            : builder.Project(input, {down});
    op::Attention attention = {
        .head_dim = latent,
        .group_size = heads.size(),
        .scale = scale,
        .epsilon = epsilon,
        .keys = {projected, 1, latent, true, builder.Vector(norm)},
        .cache = builder.PagedCache("latents", 1, latent),
        .indexer = {.cache = {.ratio = block}, .top_k = indexer.top_k, .kept = choice},
        .out = {latent, heads.size()},
        .is_output_used = !out.rows.empty()};
    if (has_indexer) index_keys.Emit(builder, projected.From(latent), attention.indexer);
    if (!attention.is_output_used) return builder.Emit(attention);

    const op::Normed low = {builder.Project(input, {queries.down}), builder.Vector(queries.norm),
                            epsilon};
    if (has_indexer) {
      attention.indexer.queries = {builder.Project(low, {queries.index_up}), indexer.heads,
                                   indexer.head_dim};
      attention.indexer.weights = projected.From(latent + 2 * indexer.head_dim);
    }
    // Each form of the heads is packed before the next is made, so they all take the same rows.
    const op::Rows wide = builder.Rows(heads.size() * std::max({latent, key_dim, value_dim}));
    const op::Packed asked = {key_dim, heads.size()};
    const op::Packed joined = {heads.size() * value_dim};
    attention.queries = {wide, heads.size(), latent};
    builder.Emit(op::NormGemm{low, {builder.Matrix(queries.up.CutRows(heads * key_dim))}, wide});
    builder.Emit(op::Pack{wide, heads.size() * key_dim, 0, asked});
    builder.Emit(op::BatchedGemm{asked, builder.Stack(keys, heads, latent), wide});
    builder.Emit(attention);
    builder.Emit(op::BatchedGemm{attention.out, builder.Stack(values, heads, value_dim), wide});
    builder.Emit(op::Pack{wide, joined.width, 0, joined});
    builder.Emit(op::Gemm{joined, builder.Matrix(output.CutColumns(heads * value_dim)), out});
  };
  return {"latent attention", all_heads, UnitsPerCut(output, value_dim), 1, emit};
}

}  // namespace yoke

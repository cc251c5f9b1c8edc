// The settings and tensors of deepseek4: compressed attention, and a residual of mixed streams.
#include <algorithm>

#include "common/architectures/rope.h"
#include "common/architectures/usual_blocks.h"
#include "common/op_limits.h"

namespace yoke {
namespace {

// Only at this ratio do blocks overlap, and does an index choose among the entries.
constexpr int kIndexedRatio = 4;
constexpr int kMaxWindow = 4096;
constexpr int kMaxRounds = 1000;

void ReadRouting(ModelReader& reader, ModelSpec& model) {
  model.experts_scale = static_cast<float>(reader.Positive("expert_weights_scale"));
  model.dense_width = reader.Count("expert_shared_count", kMaxExpertsPerRow) * model.expert_width;
  // Of one shared expert, or of all.
  reader.Within("expert_shared_feed_forward_length", model.expert_width, model.dense_width,
                model.dense_width);

  const size_t layers = model.layers.size();
  const std::vector<double> routed = reader.List<double>("swiglu_clamp_exp", layers);
  const std::vector<double> shared =
      reader.Has("swiglu_clamp_shexp") ? reader.List<double>("swiglu_clamp_shexp", layers) : routed;
  for (size_t i = 0; i < layers; ++i) {  // 0 means no limit.
    if (routed[i] > 0) model.layers[i].expert_limit = static_cast<float>(routed[i]);
    if (shared[i] > 0) model.layers[i].dense_limit = static_cast<float>(shared[i]);
  }
}

// A head compresses nothing, so a block with a ratio is a layer.
void RefuseLostLayer(ModelReader& reader, const ModelSpec& model) {
  const size_t next = model.layers.size();
  if (model.drafting_blocks == 0 || reader.HasTensors(Prefix().Numbered("blk.", next))) return;
  const std::span<const int64_t> ratios = reader.Integers("attention.compress_ratios");
  reader.Require(next >= ratios.size() || ratios[next] == 0,
                 "%s describes layer %d, but its tensors are missing",
                 reader.Key("attention.compress_ratios"), next);
}

void ReadSettings(ModelReader& reader, ModelSpec& model) {
  reader.Require(model.kv_heads == 1, "%s is %d, but must be 1",
                 reader.Key("attention.head_count_kv"), model.kv_heads);
  const int turned = model.rope.turned_values();
  const double base = reader.Positive("attention.compress_rope_freq_base");
  model.rope = PlainRope(turned, ReadRopeBase(reader));
  model.compressed = {reader.Count("attention.sliding_window", kMaxWindow),
                      reader.Count("attention.output_group_count", model.heads),
                      {.frequencies = ReadScaledRope(reader, turned, base).rope.frequencies}};
  reader.Require(model.heads % model.compressed.output_groups == 0,
                 "%s does not divide the %d heads", reader.Key("attention.output_group_count"),
                 model.heads);
  model.index = ReadIndexShape(reader, model);
  model.streams = {reader.Within("hyper_connection.count", 2, kMaxStreams),
                   reader.Count("hyper_connection.sinkhorn_iterations", kMaxRounds),
                   static_cast<float>(reader.Positive("hyper_connection.epsilon"))};
  // Of one stream, or of all.
  reader.Within("embedding_length_out", model.hidden, model.residual_width(), model.hidden);
  const std::vector<int> ratios = ReadRatios(reader, model);
  reader.Require(std::ranges::max(ratios) > 0, "%s is 0 for every layer, which is not supported",
                 reader.Key("attention.compress_ratios"));
  for (size_t i = 0; i < ratios.size(); ++i) {
    model.layers[i].mixer = MixerKind::kCompressed;
    model.layers[i].compressed.ratio = ratios[i];
  }
  RefuseLostLayer(reader, model);
  ReadRouting(reader, model);
}

// Before the head, the streams are only read.
StreamsSpec ReadStreams(ModelReader& reader, const ModelSpec& model, const Prefix& block,
                        bool writes = true) {
  const int count = model.streams.count;
  const int mixes = writes ? (2 + count) * count : count;
  return {.mixes = reader.Matrix(block("fn.weight"), mixes, model.residual_width()),
          .scales = reader.Vector(block("scale.weight"), writes ? 3 : 1),
          .bases = reader.Vector(block("base.weight"), mixes)};
}

CompressorSpec ReadCompressor(ModelReader& reader, const ModelSpec& model, const Prefix& names,
                              int ratio, int width) {
  const int projected = ratio == kIndexedRatio ? 2 * width : width;
  return {reader.Matrix(names("kv.weight"), projected, model.hidden),
          reader.Matrix(names("gate.weight"), projected, model.hidden),
          reader.Matrix(names("ape.weight"), ratio, projected),
          reader.Vector(names("norm.weight"), width)};
}

void ReadCompressed(ModelReader& reader, const ModelSpec& model, const Prefix& layer,
                    CompressedSpec& spec) {
  const int width = model.head_width;
  const int groups = model.compressed.output_groups;
  const int query_rank = reader.Width("attention.q_lora_rank");
  const int output_rank = reader.Width("attention.output_lora_rank");
  spec.norm = reader.Vector(layer("attn_norm.weight"), model.hidden);
  spec.query_down = reader.Matrix(layer("attn_q_a.weight"), query_rank, model.hidden);
  spec.query_norm = reader.Vector(layer("attn_q_a_norm.weight"), query_rank);
  spec.query_up = reader.Matrix(layer("attn_q_b.weight"), model.heads * width, query_rank);
  spec.kv = reader.Matrix(layer("attn_kv.weight"), width, model.hidden);
  spec.kv_norm = reader.Vector(layer("attn_kv_a_norm.weight"), width);
  spec.sinks = reader.Vector(layer("attn_sinks.weight"), model.heads);
  spec.output_down = reader.Matrices(layer("attn_output_a.weight"), groups, output_rank,
                                     model.heads / groups * width);
  spec.output_up = reader.Matrix(layer("attn_output_b.weight"), model.hidden, groups * output_rank);
  if (spec.ratio == 0) return;
  spec.compressor = ReadCompressor(reader, model, {layer("attn_compressor_")}, spec.ratio, width);
  if (spec.ratio != kIndexedRatio) return;
  const IndexShape& index = model.index;
  spec.index_compressor =
      ReadCompressor(reader, model, {layer("indexer_compressor_")}, spec.ratio, index.head_width);
  spec.index_query =
      reader.Matrix(layer("indexer.attn_q_b.weight"), index.heads * index.head_width, query_rank);
  spec.index_weights = reader.Matrix(layer("indexer.proj.weight"), index.heads, model.hidden);
}

void ReadLayer(ModelReader& reader, ModelSpec& model, int index, const Prefix& layer) {
  LayerSpec& spec = model.layers[index];
  spec.mixer_streams = ReadStreams(reader, model, {layer("hc_attn_")});
  ReadCompressed(reader, model, layer, spec.compressed);
  spec.feed_forward_streams = ReadStreams(reader, model, {layer("hc_ffn_")});
  spec.feed_forward_norm = reader.Vector(layer("ffn_norm.weight"), model.hidden);
  ReadExperts(reader, model, layer, spec);
  if (index < reader.Within("hash_layer_count", 0, kMaxWidth)) {
    spec.token_experts = reader.Indices(layer("ffn_gate_tid2eid.weight"), model.vocabulary,
                                        model.experts_per_row, model.experts);
  } else {
    spec.router_bias = reader.Vector(layer("exp_probs_b.bias"), model.experts);
  }
  reader.Ignore(layer("exp_probs_b_vl.bias"));  // Only image tokens are routed by it.
}

void ReadEnd(ModelReader& reader, ModelSpec& model) {
  model.final_streams = ReadStreams(reader, model, {"output_hc_"}, false);
  model.final_norm = reader.Vector("output_norm.weight", model.hidden);
}

// It attends to the window alone. Its file names its last streams as the model's file does its own.
void ReadDraftHead(ModelReader& reader, ModelSpec& head, const Prefix& block) {
  const LayerSpec& like = head.layers.back();
  head.layers.push_back({.mixer = MixerKind::kCompressed,
                         .dense_limit = like.dense_limit,
                         .expert_limit = like.expert_limit});
  ReadLayer(reader, head, static_cast<int>(head.layers.size()) - 1, block);
  head.final_streams = ReadStreams(reader, head, {"output_hc_"}, false);
}

}  // namespace

const CustomLayers kDeepSeek4Layers = {ReadSettings, ReadLayer, ReadEnd, ReadDraftHead};

}  // namespace yoke

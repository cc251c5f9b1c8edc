// The settings and tensors of qwen35moe and qwen4exp: mostly delta nets, and some gated attention.
#include <algorithm>
#include <tuple>
#include <utility>

#include "common/architectures/usual_blocks.h"
#include "common/op_limits.h"

namespace yoke {
namespace {

constexpr int kMaxNgram = 8;
constexpr int kMaxTableWidth = 2048;
constexpr const char* kTableName = "per_layer_token_embd.weight";

void ReadDeltaShape(ModelReader& reader, DeltaShape& delta) {
  delta.key_heads = reader.Count("ssm.group_count", kMaxHeads);
  delta.value_heads = reader.Count("ssm.time_step_rank", kMaxHeads);
  delta.head_width = reader.HeadWidth("ssm.state_size", kHeadWidths);
  delta.taps = reader.Count("ssm.conv_kernel", kMaxTaps);
  reader.Require(delta.value_heads % delta.key_heads == 0,
                 "%s is %d, which %s of %d does not divide", reader.Key("ssm.time_step_rank"),
                 delta.value_heads, reader.Key("ssm.group_count"), delta.key_heads);
  const int values = delta.value_heads * delta.head_width;
  const int stated = reader.Count("ssm.inner_size", kMaxWidth, values);
  reader.Require(stated == values, "%s is %d, but the value heads are %d wide together",
                 reader.Key("ssm.inner_size"), stated, values);
}

void ReadHybridSettings(ModelReader& reader, ModelSpec& model) {
  constexpr const char* kListKey = "attention.recurrent_layers";
  model.gates_heads = true;
  model.dense_width = reader.Width("expert_shared_feed_forward_length");
  reader.Within("expert_shared_count", 0, 1, 1);
  ReadDeltaShape(reader, model.delta);
  const int interval = reader.Count("full_attention_interval", kMaxWidth, 4);
  std::vector<int64_t> listed;
  if (reader.Has(kListKey)) listed = reader.List<int64_t>(kListKey, model.layers.size());
  bool attends = false;
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const bool is_recurrent = listed.empty() ? (i + 1) % interval != 0 : listed[i] != 0;
    if (is_recurrent) model.layers[i].mixer = MixerKind::kDelta;
    attends = attends || !is_recurrent;
  }
  reader.Require(attends, "%s leaves the model no attention layer, which is not supported",
                 reader.Key(listed.empty() ? "full_attention_interval" : kListKey));
}

struct Part {
  std::string name;
  int rows;
};

// Two matrices with the same input, which some files store as the rows of one.
std::pair<Window, Window> ReadPair(ModelReader& reader, const std::string& joined,
                                   const Part& first, const Part& second, int columns) {
  if (reader.Find(joined) == nullptr) {
    return {reader.Matrix(first.name, first.rows, columns),
            reader.Matrix(second.name, second.rows, columns)};
  }
  const Window both = reader.Matrix(joined, first.rows + second.rows, columns);
  return {both.CutRows({0, first.rows}), both.CutRows({first.rows, first.rows + second.rows})};
}

DeltaSpec ReadDelta(ModelReader& reader, const ModelSpec& model, const Prefix& layer) {
  const auto [key_heads, heads, width, taps, gates_by_sigmoid] = model.delta;
  const int values = heads * width;
  const int channels = 2 * key_heads * width + values;
  DeltaSpec delta = {.output = reader.Matrix(layer("ssm_out.weight"), model.hidden, values),
                     .convolution = reader.Matrix(layer("ssm_conv1d.weight"), channels, taps),
                     .rates = reader.Vector(layer("ssm_a"), heads),
                     .alpha_bias = reader.Vector(layer("ssm_dt.bias"), heads),
                     .head_norm = reader.Vector(layer("ssm_norm.weight"), width)};
  std::tie(delta.qkv, delta.gate) =
      ReadPair(reader, layer("attn_qkv_gate.weight"), {layer("attn_qkv.weight"), channels},
               {layer("attn_gate.weight"), values}, model.hidden);
  std::tie(delta.beta, delta.alpha) =
      ReadPair(reader, layer("ssm_beta_alpha.weight"), {layer("ssm_beta.weight"), heads},
               {layer("ssm_alpha.weight"), heads}, model.hidden);
  return delta;
}

void ReadHybridBlocks(ModelReader& reader, const ModelSpec& model, const Prefix& layer,
                      LayerSpec& spec) {
  if (spec.mixer == MixerKind::kDelta) {
    spec.delta = ReadDelta(reader, model, layer);
  } else {
    const BlockIndexSpec index = spec.attention.index;
    spec.attention = ReadAttention(reader, model, layer);
    spec.attention.index = index;
  }
  ReadExperts(reader, model, layer, spec);
  spec.dense_gate = reader.Vectors(layer("ffn_gate_inp_shexp.weight"), 1, model.hidden);
}

void ReadQwen35Layer(ModelReader& reader, ModelSpec& model, int index, const Prefix& layer) {
  LayerSpec& spec = model.layers[index];
  ReadHybridBlocks(reader, model, layer, spec);
  (spec.mixer == MixerKind::kDelta ? spec.delta.norm : spec.attention.norm) =
      reader.Vector(layer("attn_norm.weight"), model.hidden);
  spec.feed_forward_norm = reader.Vector(layer("post_attention_norm.weight"), model.hidden);
}

void ReadIndexSettings(ModelReader& reader, ModelSpec& model) {
  const std::string key = reader.Key("attention.compress_ratios");
  model.index = ReadIndexShape(reader, model);
  const std::vector<int> ratios = ReadRatios(reader, model);
  const int ratio = std::max(std::ranges::max(ratios), 1);
  for (size_t i = 0; i < ratios.size(); ++i) {
    if (model.layers[i].mixer == MixerKind::kDelta) continue;
    reader.Require(ratios[i] != 0,
                   "%s is 0 for layer %d, whose indexer needs the size of its blocks; some "
                   "converters write that wrongly, so convert the model again",
                   key, i);
    reader.Require(ratios[i] == ratio, "%s holds both %d and %d", key, ratios[i], ratio);
    model.layers[i].attention.index.ratio = ratio;
  }
  reader.Require(model.index.chosen % ratio == 0,
                 "%s is %d, which is no whole number of blocks of %d",
                 reader.Key("attention.indexer.top_k"), model.index.chosen, ratio);
  model.index.chosen /= ratio;
}

void ReadNgramTable(ModelReader& reader, ModelSpec& model) {
  const std::span<const int64_t> layers = reader.Integers("ple.layers");
  if (layers.empty()) return;
  const bool fits = layers.size() == 1 && layers[0] >= 0 && layers[0] < std::ssize(model.layers);
  reader.Require(fits, "%s must name one of the %d layers", reader.Key("ple.layers"),
                 model.layers.size());
  NgramTableSpec& table = model.ngrams;
  const int longest = reader.Within("ple.ngram_size", 2, kMaxNgram);
  table.heads_per_ngram = reader.Count("ple.heads_per_ngram", kMaxHeads / kMaxNgram);
  table.end_token = reader.Within("ple.eos_token_id", 0, model.vocabulary - 1);
  const int rows = reader.RowsOf(kTableName);
  table.rows = reader.Matrix(kTableName, rows,
                             reader.Count("embedding_length_per_layer_input", kMaxTableWidth));
  for (const int64_t multiplier : reader.List<int64_t>("ple.layer_multipliers", longest)) {
    table.multipliers.push_back(static_cast<uint64_t>(multiplier));
  }
  const int heads = (longest - 1) * table.heads_per_ngram;
  const std::vector<int64_t> firsts = reader.List<int64_t>("ple.head_offsets", heads);
  const std::vector<int64_t> sizes = reader.List<int64_t>("ple.head_vocab_sizes", heads);
  for (int head = 0; head < heads && reader.status().ok(); ++head) {
    const int64_t first = firsts[head];
    const bool inside = first >= 0 && sizes[head] > 0 && sizes[head] <= rows - first;
    reader.Require(inside, "%s and %s give head %d rows that the %d of tensor \"%s\" do not hold",
                   reader.Key("ple.head_offsets"), reader.Key("ple.head_vocab_sizes"), head, rows,
                   kTableName);
    if (inside)
      table.heads.push_back({static_cast<int>(first), static_cast<int>(first + sizes[head])});
  }
}

void ReadQwen4Settings(ModelReader& reader, ModelSpec& model) {
  ReadHybridSettings(reader, model);
  model.delta.gates_by_sigmoid = true;  // No key says so.
  model.streams.count = reader.Within("hyper_connection.count", 2, kMaxStreams);
  ReadIndexSettings(reader, model);
  ReadNgramTable(reader, model);
}

StreamsSpec ReadStreams(ModelReader& reader, const ModelSpec& model, const Prefix& block,
                        bool injects = true) {
  const int count = model.streams.count;
  const int width = model.residual_width();
  const int rank = reader.Count("hyper_connection.low_rank", kMaxWidth);
  StreamsSpec streams = {.norm = reader.Vectors(block("norm.weight"), count, model.hidden),
                         .up = reader.Matrix(block("up.weight"), width, rank)};
  if (injects) {
    std::tie(streams.down, streams.inject) =
        ReadPair(reader, block("down_inject.weight"), {block("down.weight"), rank},
                 {block("inject.weight"), count}, width);
  } else {
    streams.down = reader.Matrix(block("down.weight"), rank, width);
  }
  return streams;
}

NgramSpec ReadNgrams(ModelReader& reader, const ModelSpec& model, const Prefix& layer) {
  const auto norm = [&](const char* name) {
    return reader.Vectors(layer(name), model.streams.count, model.hidden);
  };
  const int width = model.residual_width();
  return {.key = reader.Matrix(layer("ple_key.weight"), width, model.ngrams.width()),
          .value = reader.Matrix(layer("ple_value.weight"), model.hidden, model.ngrams.width()),
          .key_norm = norm("ple_norm_key.weight"),
          .query_norm = norm("ple_norm_query.weight"),
          .convolution = reader.Matrix(layer("ple_conv1d.weight"), width,
                                       reader.Count("ple.conv_kernel", kMaxTaps)),
          .convolution_norm = norm("ple_norm_conv.weight")};
}

void ReadQwen4Layer(ModelReader& reader, ModelSpec& model, int index, const Prefix& layer) {
  LayerSpec& spec = model.layers[index];
  ReadHybridBlocks(reader, model, layer, spec);
  spec.mixer_streams = ReadStreams(reader, model, {layer("hc_attn_")});
  spec.feed_forward_streams = ReadStreams(reader, model, {layer("hc_ffn_")});
  if (std::ranges::count(reader.Integers("ple.layers"), index) > 0) {
    spec.ngrams = ReadNgrams(reader, model, layer);
  }
  if (spec.mixer == MixerKind::kDelta) return;
  const auto [heads, width, chosen] = model.index;
  BlockIndexSpec& blocks = spec.attention.index;
  blocks.query = reader.Matrix(layer("indexer.q_proj.weight"), heads * width, model.hidden);
  blocks.key = reader.Matrix(layer("indexer.k_proj.weight"), width, model.hidden);
  blocks.query_norm = reader.Vector(layer("indexer.q_norm.weight"), width);
  blocks.key_norm = reader.Vector(layer("indexer.k_norm.weight"), width);
}

void ReadQwen4End(ModelReader& reader, ModelSpec& model) {
  model.final_streams = ReadStreams(reader, model, {"output_hc_"}, false);
}

void ReadQwen35DraftHead(ModelReader& reader, ModelSpec& head, const Prefix& block) {
  head.layers.emplace_back();
  ReadQwen35Layer(reader, head, static_cast<int>(head.layers.size()) - 1, block);
}

void ReadQwen4DraftHead(ModelReader& reader, ModelSpec& head, const Prefix& block) {
  const auto like = std::ranges::find(head.layers, MixerKind::kAttention, &LayerSpec::mixer);
  head.layers.push_back({.attention = {.index = {like->attention.index.ratio}}});
  ReadQwen4Layer(reader, head, static_cast<int>(head.layers.size()) - 1, block);
  head.final_streams = ReadStreams(reader, head, {block("nextn.hc_head_")}, false);
}

}  // namespace

const CustomLayers kQwen35MoeLayers = {ReadHybridSettings, ReadQwen35Layer, nullptr,
                                       ReadQwen35DraftHead};
const CustomLayers kQwen4ExpLayers = {ReadQwen4Settings, ReadQwen4Layer, ReadQwen4End,
                                      ReadQwen4DraftHead};

}  // namespace yoke

#include "common/model/blocks/ngram_embedding.h"

namespace yoke {
namespace {

constexpr int kMaxNgram = 8;
constexpr int kMaxTableWidth = 2048;
constexpr const char* kTableName = "per_layer_token_embd.weight";

NgramTableSpec ReadTable(ModelReader& file, size_t layers) {
  const int longest = file.Within("ple.ngram_size", 2, kMaxNgram);
  const int rows = file.RowsOf(kTableName);
  NgramTableSpec table = {
      .rows = file.Read(kTableName,
                        {rows, file.Count("embedding_length_per_layer_input", kMaxTableWidth)}),
      .longest = longest,
      .heads_per_ngram = file.Count("ple.heads_per_ngram", kMaxHeads / kMaxNgram)};
  for (const int64_t multiplier : file.List<int64_t>("ple.layer_multipliers", layers * longest)) {
    table.multipliers.push_back(static_cast<uint64_t>(multiplier));
  }
  const size_t heads = layers * (longest - 1) * table.heads_per_ngram;
  const std::vector<int64_t> firsts = file.List<int64_t>("ple.head_offsets", heads);
  const std::vector<int64_t> sizes = file.List<int64_t>("ple.head_vocab_sizes", heads);
  for (size_t head = 0; head < heads; ++head) {
    const int64_t first = firsts[head];
    const bool inside = first >= 0 && sizes[head] > 0 && sizes[head] <= rows - first;
    file.RequireOfTensors(
        inside, "%s and %s give head %d rows that the %d of tensor \"%s\" do not hold",
        file.Key("ple.head_offsets"), file.Key("ple.head_vocab_sizes"), head, rows, kTableName);
    if (!inside) break;
    table.heads.push_back({static_cast<int>(first), static_cast<int>(first + sizes[head])});
  }
  return table;
}

}  // namespace

void NgramTableSpec::FindRows(std::span<const int32_t> tokens, int32_t* found) const {
  auto multiplier = multipliers.begin();
  for (auto head = heads.begin(); head != heads.end();) {
    uint64_t hash = 0;
    bool has_ended = false;
    for (int back = 0; back < longest; ++back) {
      has_ended = has_ended || back >= std::ssize(tokens) ||
                  (back > 0 && tokens.last(back + 1)[0] == end_token);
      const int32_t token = has_ended ? pad_token : tokens.last(back + 1)[0];
      hash ^= static_cast<uint64_t>(token_map.empty() ? token : token_map[token]) * *multiplier++;
      for (int i = 0; back > 0 && i < heads_per_ngram; ++i, ++head) {
        *found++ = head->begin + static_cast<int32_t>(hash % head->size());
      }
    }
  }
}

std::shared_ptr<const NgramEmbedding> ReadNgramEmbedding(const LayerReader& layer) {
  ModelReader& file = layer.file;
  const ModelSpec& model = layer.model;
  const std::span<const int64_t> layers = file.Integers("ple.layers");
  if (layers.empty()) return nullptr;
  file.Require(layers.size() == 1 && layers[0] >= 0 && layers[0] < std::ssize(model.layers),
               "%s must name one of the %d layers", file.Key("ple.layers"), model.layers.size());
  if (layers[0] != layer.index) return nullptr;
  NgramTableSpec table = ReadTable(file, 1);
  table.pad_token = table.end_token = file.Within("ple.eos_token_id", 0, model.vocabulary - 1);
  const int width = model.residual_width();
  const int taps = file.Count("ple.conv_kernel", kMaxTaps);
  const int dilation = table.longest;
  const TensorView key = layer.Matrix("ple_key.weight", width, table.width());
  const TensorView value = layer.Matrix("ple_value.weight", model.hidden, table.width());
  const TensorView key_norm = layer.Vectors("ple_norm_key.weight", model.streams);
  const TensorView stream_norm = layer.Vectors("ple_norm_query.weight", model.streams);
  const TensorView filters = layer.Matrix("ple_conv1d.weight", width, taps);
  const TensorView filter_norm = layer.Vectors("ple_norm_conv.weight", model.streams);
  const float epsilon = model.norm_epsilon;
  const auto emit = [=](ProgramBuilder& builder, const op::Streams& streams) {
    const op::Rows looked_up = builder.LookedUp(RoundUp(key.columns, kGroupWeights));
    builder.Emit(op::AwaitNgrams{});
    const op::Rows projected =
        builder.Project({.rows = looked_up, .divides = false},
                        {WeightSource::Padded(key), WeightSource::Padded(value)});
    const op::Convolution convolution = {builder.History("n-gram convolution", builder.Rows(width),
                                                         width, (taps - 1) * dilation + 1),
                                         builder.Vector(filters), taps, dilation};
    builder.Emit(op::AddNgrams{streams, projected, builder.Vector(key_norm),
                               builder.Vector(stream_norm), builder.Vector(filter_norm), epsilon,
                               convolution});
  };
  return std::make_shared<NgramEmbedding>(NgramEmbedding{table, emit});
}

std::shared_ptr<const NgramEmbedding> ReadEngram(const LayerReader& layer) {
  constexpr const char* kMapKey = "engram.token_map";
  ModelReader& file = layer.file;
  const ModelSpec& model = layer.model;
  const std::span<const int64_t> layers = layer.LayersIn("ple.layers");
  const auto own = std::ranges::find(layers, layer.index);
  if (own == layers.end()) return nullptr;
  NgramTableSpec table = ReadTable(file, layers.size());
  table.pad_token = file.Within("engram.pad_token_id", 0, model.vocabulary - 1);
  const std::span<const int64_t> ids = file.Integers(kMapKey);
  table.token_map.assign(ids.begin(), ids.end());
  file.Require(
      std::ssize(table.token_map) >= model.vocabulary && std::ranges::min(table.token_map) >= 0,
      "%s must give each of the %d tokens an id of 0 or more", file.Key(kMapKey), model.vocabulary);
  const int width = table.width() / static_cast<int>(layers.size());
  const int first = width * static_cast<int>(own - layers.begin());
  const TensorView matrix =
      layer.Matrix("engram_kv.weight", model.residual_width() + model.hidden, width);
  const TensorView gates = layer.Matrix("engram_gate.weight", model.streams, model.hidden);
  const auto emit = [=, all = table.width(), ones = std::vector(model.residual_width(), 1.0F),
                     epsilon = model.norm_epsilon](ProgramBuilder& builder,
                                                   const op::Streams& streams) {
    const op::Packed rows = {RoundUp(width, kGroupWeights)};
    const op::Rows projected = builder.Rows(matrix.rows);
    builder.Emit(op::AwaitNgrams{});
    builder.Emit(
        op::Pack{builder.LookedUp(RoundUp(all, kGroupWeights)).From(first), width, 0, rows});
    builder.Emit(op::Gemm{rows, builder.Matrix(WeightSource::Padded(matrix)), {projected, false}});
    builder.Emit(op::AddNgrams{
        streams, projected, builder.Vector(gates), builder.Constants(ones), {}, epsilon});
  };
  return std::make_shared<NgramEmbedding>(NgramEmbedding{table, emit});
}

const NgramTableSpec& NgramTableOf(const ModelSpec& model) {
  const auto layer =
      std::ranges::find_if(model.layers, [](const Layer& each) { return each.ngrams != nullptr; });
  YOKE_CHECK(layer != model.layers.end());
  return layer->ngrams->table;
}

}  // namespace yoke

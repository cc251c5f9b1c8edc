#include "common/model/blocks/ngram_embedding.h"

namespace yoke {
namespace {

constexpr int kMaxNgram = 8;
constexpr int kMaxTableWidth = 2048;
constexpr const char* kTableName = "per_layer_token_embd.weight";

NgramTableSpec ReadTable(ModelReader& file, int vocabulary) {
  const int longest = file.Within("ple.ngram_size", 2, kMaxNgram);
  const int rows = file.RowsOf(kTableName);
  NgramTableSpec table = {
      .rows = file.Read(kTableName,
                        {rows, file.Count("embedding_length_per_layer_input", kMaxTableWidth)}),
      .heads_per_ngram = file.Count("ple.heads_per_ngram", kMaxHeads / kMaxNgram),
      .end_token = file.Within("ple.eos_token_id", 0, vocabulary - 1)};
  for (const int64_t multiplier : file.List<int64_t>("ple.layer_multipliers", longest)) {
    table.multipliers.push_back(static_cast<uint64_t>(multiplier));
  }
  const int heads = (longest - 1) * table.heads_per_ngram;
  const std::vector<int64_t> firsts = file.List<int64_t>("ple.head_offsets", heads);
  const std::vector<int64_t> sizes = file.List<int64_t>("ple.head_vocab_sizes", heads);
  for (int head = 0; head < heads; ++head) {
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

std::shared_ptr<const NgramEmbedding> ReadNgramEmbedding(const LayerReader& layer) {
  ModelReader& file = layer.file;
  const ModelSpec& model = layer.model;
  const std::span<const int64_t> layers = file.Integers("ple.layers");
  if (layers.empty()) return nullptr;
  file.Require(layers.size() == 1 && layers[0] >= 0 && layers[0] < std::ssize(model.layers),
               "%s must name one of the %d layers", file.Key("ple.layers"), model.layers.size());
  if (layers[0] != layer.index) return nullptr;
  const NgramTableSpec table = ReadTable(file, model.vocabulary);
  const int width = model.residual_width();
  const int taps = file.Count("ple.conv_kernel", kMaxTaps);
  const auto dilation = static_cast<int>(table.multipliers.size());
  const TensorView key = layer.Matrix("ple_key.weight", width, table.width());
  const TensorView value = layer.Matrix("ple_value.weight", model.hidden, table.width());
  const TensorView key_norm = layer.Vectors("ple_norm_key.weight", model.streams);
  const TensorView stream_norm = layer.Vectors("ple_norm_query.weight", model.streams);
  const TensorView filters = layer.Matrix("ple_conv1d.weight", width, taps);
  const TensorView filter_norm = layer.Vectors("ple_norm_conv.weight", model.streams);
  const float epsilon = model.norm_epsilon;
  const auto emit = [=](ProgramBuilder& builder, const op::Streams& streams) {
    const op::Rows looked_up = builder.LookedUp(RoundUp(key.columns, kGroupWeights));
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

const NgramTableSpec& NgramTableOf(const ModelSpec& model) {
  const auto layer =
      std::ranges::find_if(model.layers, [](const Layer& each) { return each.ngrams != nullptr; });
  YOKE_CHECK(layer != model.layers.end());
  return layer->ngrams->table;
}

}  // namespace yoke

#include "common/architectures/layer_layout.h"

#include <algorithm>
#include <utility>

#include "common/architectures/shares.h"
#include "proto/plan.pb.h"

namespace yoke {
namespace {

constexpr int64_t kFloatBytes = 4;

void Raise(int& limit, int value) { limit = std::max(limit, value); }

enum class Along : uint8_t { kRows, kColumns };

// Some parts of `whole`, joined.
Placed Gather(const Window& whole, Along along, const std::vector<Interval>& parts) {
  int size = 0;
  for (const Interval part : parts) size += part.size();
  const bool by_rows = along == Along::kRows;
  if (size == (by_rows ? whole.rows : whole.columns)) return {whole};
  Placed joined = {{.type = whole.type,
                    .rows = by_rows ? size : whole.rows,
                    .columns = by_rows ? whole.columns : size}};
  for (const Interval part : parts) {
    joined.pieces.push_back(by_rows ? whole.CutRows(part) : whole.CutColumns(part));
  }
  return joined;
}

}  // namespace

SharePlacer::SharePlacer(const ModelSpec& model, KvType kv_type, int context)
    : model_(model), kv_type_(kv_type), context_(context) {
  // A block's input and output. Ranks with no share of it still take part in the output's sum.
  if (model.streams.count > 1) stream_width_ = 2 * model.hidden + kStreamFactorFloats;
}

Placed SharePlacer::Matrix(const Window& source) { return Matrix(Placed{source}); }
Placed SharePlacer::Floats(const Window& source) { return Floats(Placed{source}); }

Placed SharePlacer::Matrix(Placed joined) {
  const Window& shape = joined.source;
  products_.count += shape.empty() ? 0 : 1;
  products_.bytes += shape.bytes();
  products_.weights += int64_t{shape.rows} * shape.columns;
  joined.offset_bytes = Bytes(shape.bytes());
  return joined;
}

Placed SharePlacer::Floats(Placed joined) {
  joined.offset_bytes = Bytes(kFloatBytes * joined.source.rows * joined.source.columns);
  return joined;
}

// Kernels read whole groups. Only a matrix of floats can lack some.
Placed SharePlacer::Padded(const Window& source) {
  if (source.columns % kGroupWeights == 0) return Matrix(source);
  const Window shape = {
      .type = source.type, .rows = source.rows, .columns = RoundUp(source.columns, kGroupWeights)};
  return Matrix(Placed{.source = shape, .pieces = {source}});
}

HistoryShare SharePlacer::History(int width, int length) {
  return {width, length, state_.Take(kFloatBytes * width * length)};
}

int64_t SharePlacer::Entries(int tables, int width, int ratio) {
  return page_.Take(tables * KvBytes(kv_type_, PageEntries(ratio), width));
}

void SharePlacer::NeedRows(std::initializer_list<int> widths) {
  int sum = 0;
  for (const int width : widths) sum += WorkingWidth(width);
  Raise(block_width_, sum);
}

void SharePlacer::NeedIndex(int ratio) {
  Raise(limits_.index_entries, context_ / ratio);
  limits_.chosen_entries = model_.index.chosen;
}

StreamsShare SharePlacer::Streams(const StreamsSpec& spec) {
  const int width = model_.residual_width();
  if (!spec.mixes.empty()) {
    Raise(limits_.normed_width, width);
    NeedRows({spec.mixes.rows});
    return {
        .mixes = Matrix(spec.mixes), .scales = Floats(spec.scales), .bases = Floats(spec.bases)};
  }
  if (spec.down.empty()) return {};
  const int low_rows = spec.down.rows + spec.inject.rows;
  Raise(limits_.operand_width, std::max(width, RoundUp(spec.down.rows, kGroupWeights)));
  NeedRows({low_rows, width});
  const bool joins = !spec.inject.empty() && spec.inject.type == spec.down.type;
  const Placed both = {.source = {.type = spec.down.type, .rows = low_rows, .columns = width},
                       .pieces = {spec.down, spec.inject}};
  return {.norm = Floats(spec.norm),
          .down = joins ? Matrix(both) : Matrix(spec.down),
          .inject = Matrix(joins ? Window() : spec.inject),
          .up = Padded(spec.up),
          .rank = spec.down.rows,
          .injects = !spec.inject.empty()};
}

JoinShare SharePlacer::Join(const JoinSpec& spec) {
  const int width = model_.residual_width();
  Raise(limits_.operand_width, 2 * width);
  NeedRows({model_.hidden});
  const Window& norm = spec.hidden_norm;
  const int copies = width / (norm.rows * norm.columns);
  const Window shape = {.type = norm.type, .rows = copies * norm.rows, .columns = norm.columns};
  return {Floats(spec.embedding_norm),
          Floats({.source = shape, .pieces = std::vector(copies, norm)}), Matrix(spec.matrix),
          History(width, 2)};
}

NgramShare SharePlacer::Ngrams(const NgramSpec& spec) {
  if (spec.key.empty()) return {};
  const int width = model_.residual_width();
  const auto spacing = static_cast<int>(model_.ngrams.multipliers.size());
  Raise(limits_.normed_width, RoundUp(spec.key.columns, kGroupWeights));
  NeedRows({width + model_.hidden, width});
  return {Padded(spec.key),
          Padded(spec.value),
          Floats(spec.key_norm),
          Floats(spec.query_norm),
          Floats(spec.convolution),
          Floats(spec.convolution_norm),
          History(width, (spec.convolution.columns - 1) * spacing + 1)};
}

AttentionShare SharePlacer::Attention(const AttentionSpec& spec, Interval heads) {
  const Interval kv_heads = KvHeadsOf(model_, heads);
  const Interval outputs = heads * model_.head_width;
  const Interval queries = outputs * (model_.gates_heads ? 2 : 1);
  const Interval keys = kv_heads * model_.head_width;
  AttentionShare share = {
      .heads = heads,
      .kv_heads = kv_heads,
      .norm = Floats(spec.norm),
      .query = Matrix(spec.query.CutRows(queries)),
      .key = Matrix(spec.key.CutRows(keys)),
      .value = Matrix(spec.value.CutRows(keys)),
      .output = Matrix(spec.output.CutColumns(outputs)),
      .query_norm = Floats(spec.query_norm),
      .key_norm = Floats(spec.key_norm),
      .page_offset_bytes = Entries(2 * kv_heads.size(), model_.head_width, 1),
      .page_bytes = 2 * KvBytes(kv_type_, kPageTokens, model_.head_width) * kv_heads.size()};
  Raise(model_.gates_heads ? limits_.gathering_heads : limits_.heads, heads.size());
  if (model_.gates_heads) Raise(limits_.operand_width, outputs.size());
  const BlockIndexSpec& index = spec.index;
  NeedRows({queries.size() + 2 * keys.size() + index.query.rows + index.key.rows, index.key.rows});
  if (index.ratio == 0) return share;
  NeedIndex(index.ratio);
  share.index = {index.ratio,
                 Matrix(index.query),
                 Matrix(index.key),
                 Floats(index.query_norm),
                 Floats(index.key_norm),
                 History(index.key.rows, index.ratio),
                 Entries(1, index.key.rows, index.ratio)};
  return share;
}

// The value heads of a range of key heads lie apart, so the rank gathers them.
DeltaShare SharePlacer::Delta(const DeltaSpec& spec, Interval key_heads) {
  const DeltaShape& shape = model_.delta;
  const int width = shape.head_width;
  std::vector<Interval> heads;
  std::vector<Interval> values;
  std::vector<Interval> channels = {key_heads * width, (key_heads + shape.key_heads) * width};
  for (int first = 0; first < shape.value_heads; first += shape.key_heads) {
    values.push_back(heads.emplace_back(key_heads + first) * width);
    channels.push_back(values.back() + 2 * shape.key_heads * width);
  }
  const int value_heads = key_heads.size() * static_cast<int>(heads.size());
  const int inputs = (2 * key_heads.size() + value_heads) * width;
  Raise(limits_.recurrent_heads, value_heads);
  limits_.recurrent_width = width;
  Raise(limits_.operand_width, value_heads * width);
  NeedRows({inputs + value_heads * (width + 2), inputs});
  return {key_heads.size(),
          value_heads,
          Floats(spec.norm),
          Matrix(Gather(spec.qkv, Along::kRows, channels)),
          Matrix(Gather(spec.gate, Along::kRows, values)),
          Matrix(Gather(spec.beta, Along::kRows, heads)),
          Matrix(Gather(spec.alpha, Along::kRows, heads)),
          Matrix(Gather(spec.output, Along::kColumns, values)),
          Floats(Gather(spec.convolution, Along::kRows, channels)),
          Floats(Gather(spec.rates, Along::kColumns, heads)),
          Floats(Gather(spec.alpha_bias, Along::kColumns, heads)),
          Floats(spec.head_norm),
          History(inputs, shape.taps),
          state_.Take(kFloatBytes * value_heads * width * width)};
}

CompressorShare SharePlacer::Compressor(const CompressorSpec& spec, int ratio) {
  if (spec.value.empty()) return {};
  return {Matrix(spec.value), Matrix(spec.gate), Floats(spec.gate_bias), Floats(spec.norm),
          Entries(1, spec.norm.columns, ratio)};
}

CompressedShare SharePlacer::Compressed(const CompressedSpec& spec, Interval heads) {
  const int width = model_.head_width;
  const int group_heads = model_.heads / model_.compressed.output_groups;
  const int rank = spec.output_down.rows / model_.compressed.output_groups;
  const Interval groups = {heads.begin / group_heads, heads.end / group_heads};
  const int pooled = 2 * (spec.compressor.value.rows + spec.index_compressor.value.rows);
  const bool overlaps = spec.compressor.value.rows > width;
  CompressedShare share = {.heads = heads,
                           .ratio = spec.ratio,
                           .norm = Floats(spec.norm),
                           .query_down = Matrix(spec.query_down),
                           .query_norm = Floats(spec.query_norm),
                           .query_up = Matrix(spec.query_up.CutRows(heads * width)),
                           .kv = Matrix(spec.kv),
                           .kv_norm = Floats(spec.kv_norm),
                           .sinks = Floats(spec.sinks.CutColumns(heads)),
                           .output_up = Matrix(spec.output_up.CutColumns(groups * rank)),
                           .compressor = Compressor(spec.compressor, spec.ratio),
                           .index_compressor = Compressor(spec.index_compressor, spec.ratio),
                           .index_query = Matrix(spec.index_query),
                           .index_weights = Matrix(spec.index_weights),
                           .window = History(width, model_.compressed.window),
                           .open_blocks = History(pooled, overlaps ? 2 * spec.ratio : spec.ratio)};
  for (int group = groups.begin; group < groups.end; ++group) {
    share.output_down.push_back(
        Matrix(spec.output_down.CutRows(Interval{group, group + 1} * rank)));
  }
  if (!spec.index_query.empty()) NeedIndex(spec.ratio);
  Raise(limits_.gathering_heads, heads.size());
  Raise(limits_.normed_width, spec.query_down.rows);
  Raise(limits_.operand_width, std::max(heads.size() * width, groups.size() * rank));
  NeedRows({spec.query_down.rows, heads.size() * width + spec.index_query.rows,
            width + pooled + spec.index_weights.rows, width, spec.index_compressor.norm.columns,
            groups.size() * rank});
  return share;
}

DenseShare SharePlacer::Dense(const LayerSpec& spec, Interval columns) {
  if (columns.empty()) return {};
  const GatedSpec part = spec.dense.Cut(columns);
  Raise(limits_.dense_width, columns.size());
  return {columns,           Floats(spec.feed_forward_norm), Matrix(part.gate), Matrix(part.up),
          Matrix(part.down), Floats(spec.dense_gate)};
}

ExpertsShare SharePlacer::Experts(const LayerSpec& spec, const v1::LayerShare& share,
                                  bool has_tiers) {
  if (spec.experts.empty()) return {};
  if (model_.dense_width > 0) NeedRows({model_.hidden});
  const Interval experts = ToInterval(share.experts());
  const Interval shared = ToInterval(share.shared_experts());
  const Interval columns = shared.empty() ? ToInterval(share.expert_columns())
                                          : Interval{0, spec.experts.front().gate.rows};
  if ((experts.empty() && shared.empty()) || columns.empty()) return {};
  Raise(limits_.expert_width, columns.size());
  const GatedSpec part = spec.experts.front().Cut(columns);
  Packer slot;
  slot.Take(part.gate.bytes());
  const int64_t up = slot.Take(part.up.bytes());
  const int64_t down = slot.Take(part.down.bytes());
  const auto take = [&](int64_t bytes) { return Bytes(has_tiers ? 0 : bytes); };
  return {.experts = experts,
          .columns = columns,
          .shared = shared,
          .norm = Floats(spec.feed_forward_norm),
          .router = Matrix(spec.router),
          .router_bias = Floats(spec.router_bias),
          .token_experts = Floats(spec.token_experts),
          .has_tiers = has_tiers,
          .table_offset_bytes = take(std::ssize(spec.experts) * int64_t{sizeof(void*)}),
          .slots_offset_bytes = take(experts.size() * slot.bytes()),
          .slot_bytes = slot.bytes(),
          .up_in_slot_bytes = up,
          .down_in_slot_bytes = down};
}

LayerLayout SharePlacer::Layer(const LayerSpec& spec, const v1::LayerShare& share, bool has_tiers) {
  LayerLayout layer;
  products_ = {};
  if (const Interval heads = ToInterval(share.heads()); !heads.empty()) {
    layer.ngrams = Ngrams(spec.ngrams);
    layer.mixer_streams = Streams(spec.mixer_streams);
    if (spec.mixer == MixerKind::kAttention) layer.attention = Attention(spec.attention, heads);
    if (spec.mixer == MixerKind::kDelta) layer.delta = Delta(spec.delta, heads);
    if (spec.mixer == MixerKind::kCompressed) layer.compressed = Compressed(spec.compressed, heads);
  }
  layer.mixer_products = std::exchange(products_, {});
  if (HasFeedForward(share) || !ToInterval(share.shared_experts()).empty()) {
    layer.feed_forward_streams = Streams(spec.feed_forward_streams);
  }
  layer.dense = Dense(spec, ToInterval(share.dense_columns()));
  layer.dense_products = products_;
  layer.experts = Experts(spec, share, has_tiers);
  return layer;
}

}  // namespace yoke

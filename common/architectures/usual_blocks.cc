#include "common/architectures/usual_blocks.h"

#include <tuple>

#include "common/op_limits.h"

namespace yoke {
namespace {

std::vector<GatedSpec> ReadSeparateExperts(ModelReader& reader, const ModelSpec& model,
                                           const Prefix& layer) {
  const ExpertNames& names = *reader.naming().dialect->experts;
  const auto types = [](const GatedSpec& expert) {
    return std::tuple(expert.gate.type, expert.up.type, expert.down.type);
  };
  std::vector<GatedSpec> experts(model.experts);
  for (size_t i = 0; i < experts.size(); ++i) {
    const Prefix expert = layer.Numbered(names.each, i);
    experts[i] = {reader.Matrix(expert(names.each_gate), model.expert_width, model.hidden),
                  reader.Matrix(expert(names.each_up), model.expert_width, model.hidden),
                  reader.Matrix(expert(names.each_down), model.hidden, model.expert_width)};
    reader.Require(types(experts[i]) == types(experts[0]),
                   "the tensors %s* differ in type from the layer's first expert", expert.text);
  }
  return experts;
}

std::vector<GatedSpec> ReadAllExperts(ModelReader& reader, const ModelSpec& model,
                                      const Prefix& layer) {
  const ExpertNames& names = *reader.naming().dialect->experts;
  const bool has_fused = reader.Find(layer(names.fused_gate_up)) != nullptr;
  if (!has_fused && !names.each.empty()) return ReadSeparateExperts(reader, model, layer);

  const bool fused = has_fused || names.gate.empty();
  const int width = model.expert_width;
  const int stride = fused ? 2 * width : width;
  const auto stack = [&](std::string_view name) {
    return reader.Stack(layer(fused ? names.fused_gate_up : name), model.experts, stride,
                        model.hidden);
  };
  const Window gates = stack(names.gate);
  const Window ups = stack(names.up);
  const Window downs = reader.Stack(layer(names.down), model.experts, model.hidden, width);
  std::vector<GatedSpec> experts(model.experts);
  for (int i = 0; i < model.experts; ++i) {
    const Interval rows = Interval{i, i + 1} * stride;
    experts[i] = {gates.CutRows({rows.begin, rows.begin + width}),
                  ups.CutRows({rows.end - width, rows.end}),
                  downs.CutRows(Interval{i, i + 1} * model.hidden)};
  }
  return experts;
}

}  // namespace

AttentionSpec ReadAttention(ModelReader& reader, const ModelSpec& model, const Prefix& layer) {
  const TensorNames& names = *reader.naming().tensors;
  const int outputs = model.heads * model.head_width;
  const int queries = model.gates_heads ? 2 * outputs : outputs;
  const int keys = model.kv_heads * model.head_width;
  AttentionSpec attention;
  if (reader.Find(layer(names.fused_qkv)) != nullptr) {
    const Window fused = reader.Matrix(layer(names.fused_qkv), queries + 2 * keys, model.hidden);
    attention.query = fused.CutRows({0, queries});
    attention.key = fused.CutRows({queries, queries + keys});
    attention.value = fused.CutRows({queries + keys, queries + 2 * keys});
  } else {
    attention.query = reader.Matrix(layer(names.query), queries, model.hidden);
    attention.key = reader.Matrix(layer(names.key), keys, model.hidden);
    attention.value = reader.Matrix(layer(names.value), keys, model.hidden);
  }
  attention.output = reader.Matrix(layer(names.output), model.hidden, outputs);
  if (reader.naming().architecture->head_norms) {
    attention.query_norm = reader.Vector(layer(names.query_norm), model.head_width);
    attention.key_norm = reader.Vector(layer(names.key_norm), model.head_width);
  }
  return attention;
}

void ReadExperts(ModelReader& reader, const ModelSpec& model, const Prefix& layer,
                 LayerSpec& spec) {
  const ExpertNames& names = *reader.naming().dialect->experts;
  spec.router = reader.Matrix(layer(names.router), model.experts, model.hidden);
  spec.experts = ReadAllExperts(reader, model, layer);
  if (model.dense_width == 0) return;
  spec.dense = {reader.Matrix(layer("ffn_gate_shexp.weight"), model.dense_width, model.hidden),
                reader.Matrix(layer("ffn_up_shexp.weight"), model.dense_width, model.hidden),
                reader.Matrix(layer("ffn_down_shexp.weight"), model.hidden, model.dense_width)};
}

IndexShape ReadIndexShape(ModelReader& reader, const ModelSpec& model) {
  constexpr const char* kWidthKey = "attention.indexer.key_length";
  const IndexShape index = {reader.Count("attention.indexer.head_count", kMaxHeads),
                            reader.HeadWidth(kWidthKey, kHeadWidths),
                            reader.Count("attention.indexer.top_k", kMaxWidth)};
  reader.Require(index.head_width >= model.rope.turned_values(),
                 "%s is %d, but RoPE turns %d values", reader.Key(kWidthKey), index.head_width,
                 model.rope.turned_values());
  return index;
}

std::vector<int> ReadRatios(ModelReader& reader, const ModelSpec& model) {
  constexpr const char* kKey = "attention.compress_ratios";
  constexpr int kMostTokens = 1024;
  std::vector<int> ratios;
  for (const int64_t ratio : reader.List<int64_t>(kKey, model.layers.size())) {
    const bool fits = ratio == 0 || (ratio >= 2 && ratio <= kMostTokens);
    reader.Require(fits, "%s holds %d, but Yoke supports 0, and 2 to %d", reader.Key(kKey), ratio,
                   kMostTokens);
    ratios.push_back(fits ? static_cast<int>(ratio) : 0);
  }
  return ratios;
}

}  // namespace yoke

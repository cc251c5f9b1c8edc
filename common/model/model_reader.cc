#include "common/model/model_reader.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "absl/strings/str_join.h"
#include "common/model/family.h"

namespace yoke {

namespace {

// The names that most Hugging Face checkpoints share.
constexpr Rename kUsualRenames[] = {
    {"block_count", "num_hidden_layers"},
    {"context_length", "max_position_embeddings"},
    {"embedding_length", "hidden_size"},
    {"attention.head_count", "num_attention_heads"},
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.key_length", "head_dim"},
    {"feed_forward_length", "intermediate_size"},
    {"expert_used_count", "num_experts_per_tok"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"attention.scale", "attention_multiplier"},
    {"embedding_scale", "embedding_multiplier"},
    {"residual_scale", "residual_multiplier"},
    {"logit_scale", "logits_scaling"},

    {"token_embd.weight", "model.embed_tokens.weight"},
    {"output_norm.weight", "model.norm.weight"},
    {"output.weight", "lm_head.weight"},
    {"blk.", "model.layers."},
    {"attn_norm.weight", "input_layernorm.weight"},
    {"attn_q.weight", "self_attn.q_proj.weight"},
    {"attn_k.weight", "self_attn.k_proj.weight"},
    {"attn_v.weight", "self_attn.v_proj.weight"},
    {"attn_output.weight", "self_attn.o_proj.weight"},
    {"attn_q_norm.weight", "self_attn.q_norm.weight"},
    {"attn_k_norm.weight", "self_attn.k_norm.weight"},
    {"ffn_norm.weight", "post_attention_layernorm.weight"},
    {"ffn_gate.weight", "mlp.gate_proj.weight"},
    {"ffn_up.weight", "mlp.up_proj.weight"},
    {"ffn_down.weight", "mlp.down_proj.weight"},
};

// Empty unless `name` is that of weights.
std::string ScaleName(std::string_view name) {
  return name.ends_with(".weight") ? std::string(name.substr(0, name.rfind('.'))) + ".scale" : "";
}

// Whether the kernels that read the matrix `name` apply a scale. These are the projections that FP8
// and NVFP4 checkpoints quantise, and the n-gram table.
bool TakesScale(std::string_view name) {
  if (!name.starts_with("blk.")) {
    return name == "output.weight" || name == "per_layer_token_embd.weight";
  }
  name.remove_prefix(name.find('.', name.find('.') + 1) + 1);
  return !name.starts_with("ffn_gate_inp") &&
         std::ranges::any_of(
             std::array{"attn_", "ffn_", "ssm_", "nextn.eh_proj", "nextn.shared_head_head"},
             [&](const char* start) { return name.starts_with(start); });
}

// These serve engines that round activations or the KV cache to FP8 or FP4. Old checkpoints store
// the RoPE table, which Transformers too computes from the settings.
bool IsSpare(std::string_view name, bool is_gguf) {
  return is_gguf ? name.ends_with(".input_scale") || name.ends_with(".attn_k.k_scale") ||
                       name.ends_with(".attn_v.v_scale")
                 : name.ends_with(".rotary_emb.inv_freq");
}

}  // namespace

ModelReader::ModelReader(const ModelFiles& settings, const ModelFiles& tensors,
                         const Family& family)
    : settings_(settings), files_(tensors), family_(family) {
  if (gguf()) keys_.prefix = std::string(family.architecture) + ".";
}

std::string_view ModelReader::Local(std::string_view name) const {
  if (gguf()) return name;
  for (const std::span<const Rename> renames : {family_.hugging_face.renames, {kUsualRenames}}) {
    std::string_view found;
    for (const auto& [from, to] : renames) {
      if (from != name) continue;
      if (settings_.metadata.Has(std::string(to))) return to;
      if (found.empty()) found = to;
    }
    if (!found.empty()) return found;
  }
  return name;
}

template <typename T>
T ModelReader::ValueOr(absl::StatusOr<T> result, T otherwise) {
  settings_status_.Update(result.status());
  return std::move(result).value_or(std::move(otherwise));
}

bool ModelReader::Has(std::string_view key) const {
  return !key.empty() && settings_.metadata.Has(Key(key));
}

int ModelReader::Within(std::string_view key, int least, int most, std::optional<int> fallback,
                        std::optional<size_t> layer) {
  auto list = settings_.metadata.Integers(Use(key)).value_or(std::span<const int64_t>());
  // An MTP layer that the list leaves out is like the last.
  if (layer && !list.empty()) list = list.subspan(std::min(*layer, list.size() - 1), 1);
  const int64_t value =
      list.empty() ? ValueOr<int64_t>(settings_.metadata.Integer(Key(key), fallback), least)
                   : list.front();
  for (const int64_t other : list) {
    Require(other == value, "%s holds both %d and %d, but Yoke needs one value for all layers",
            Key(key), value, other);
  }
  const bool fits = value >= least && value <= most;
  Require(fits, "%s is %d, but Yoke supports %d to %d", Key(key), value, least, most);
  return fits ? static_cast<int>(value) : least;
}

int ModelReader::Width(std::string_view key, std::optional<size_t> layer) {
  const int width = Within(key, 1, kMaxWidth, {}, layer);
  Require(width % kGroupWeights == 0, "%s is %d, but must be a multiple of %d", Key(key), width,
          kGroupWeights);
  return width;
}

int ModelReader::HeadWidth(std::string_view key, std::span<const int> widths,
                           std::optional<int> fallback) {
  const int width = Count(key, kMaxWidth, fallback);
  const bool fits = std::ranges::count(widths, width) != 0;
  Require(fits, "the heads are %d wide (%s), but Yoke supports %s", width, Key(key),
          absl::StrJoin(widths, widths.size() > 2 ? ", " : " and "));
  return fits ? width : widths.front();
}

int ModelReader::HeadDim(int hidden) {
  constexpr const char* kKey = "attention.key_length";
  int usual = gguf() ? 0 : family_.hugging_face.default_head_dim;
  if (usual == 0 && !Has(kKey)) usual = hidden / Count("attention.head_count", kMaxHeads);
  return HeadWidth(kKey, kSparseHeadDims, usual);
}

double ModelReader::Positive(std::string_view key, std::optional<double> fallback) {
  const double value = ValueOr(settings_.metadata.Number(Use(key), fallback), 1.0);
  const bool fits =
      value >= std::numeric_limits<float>::min() && value <= std::numeric_limits<float>::max();
  Require(fits, "%s is %g, but must be positive and finite", Key(key), value);
  return fits ? value : 1;
}

double ModelReader::Number(std::string_view key, double fallback) {
  return ValueOr(settings_.metadata.Number(Use(key), fallback), fallback);
}

void ModelReader::RefuseOtherThan(std::string_view key, double usual) {
  const double given = Number(key, 0);
  Require(given == 0 || std::abs(given - usual) <= 1e-6 * usual,
          "%s is %g, but Yoke supports only %g", Key(key), given, usual);
}

bool ModelReader::Flag(std::string_view key, bool fallback) {
  return ValueOr(settings_.metadata.Flag(Use(key), fallback), fallback);
}

std::string ModelReader::Text(std::string_view key, const std::string& fallback) {
  return ValueOr(settings_.metadata.Text(Use(key), fallback), fallback);
}

std::span<const std::string> ModelReader::Texts(std::string_view key) {
  if (!Has(key)) return {};
  return ValueOr(settings_.metadata.Texts(Use(key)), {});
}

template <typename T>
std::vector<T> ModelReader::List(std::string_view key, size_t count) {
  const auto found = settings_.metadata.values().find(Use(key));
  const Metadata::Value* value =
      found == settings_.metadata.values().end() ? nullptr : &found->second;
  if (const T* lone = std::get_if<T>(value)) return std::vector<T>(count, *lone);
  const auto* list = std::get_if<std::vector<T>>(value);
  if (list != nullptr && list->size() >= count) return {list->begin(), list->begin() + count};
  Require(false, "%s must be a list of at least %d %s", Key(key), count,
          std::is_integral_v<T> ? "integers" : "real numbers");
  return std::vector<T>(count);
}

template std::vector<int64_t> ModelReader::List(std::string_view key, size_t count);
template std::vector<double> ModelReader::List(std::string_view key, size_t count);

std::span<const int64_t> ModelReader::Integers(std::string_view key) {
  if (!Has(key)) return {};
  return ValueOr(settings_.metadata.Integers(Use(key)), {});
}

void ModelReader::RefuseUnsupportedSettings() {
  settings_status_.Update(yoke::RefuseUnsupportedSettings(settings_, keys_));
}

const Tensor* ModelReader::Find(std::string_view name) const {
  const auto found = files_.tensors.find(name);
  return found == files_.tensors.end() ? nullptr : &found->second;
}

std::span<const int64_t> ModelReader::ShapeOf(std::string_view name) const {
  const Tensor* tensor = Find(name);
  return tensor == nullptr ? std::span<const int64_t>() : tensor->shape;
}

int ModelReader::RowsOf(std::string_view name) const {
  const int64_t rows = ShapeOf(name).empty() ? 1 : ShapeOf(name).front();
  return static_cast<int>(std::min<int64_t>(rows, std::numeric_limits<int>::max()));
}

TensorView ModelReader::Read(std::string_view name, const std::vector<int64_t>& shape,
                             bool integers) {
  if (!status().ok()) return {};
  const Tensor* tensor = Find(name);
  if (tensor == nullptr) {
    status_ = Invalid("tensor %s is missing", Quoted(name));
  } else if (tensor->holds_integers != integers) {
    status_ = Invalid("tensor %s must %shold integers (I32)", Quoted(name), integers ? "" : "not ");
  } else if (tensor->shape != shape) {
    status_ = Invalid("tensor %s has the shape %s, but the model's settings call for %s",
                      Quoted(name), ShapeText(tensor->shape), ShapeText(shape));
  }
  if (!status_.ok()) return {};
  read_.insert(tensor);
  const int64_t row_bytes = WeightBytes(tensor->type, shape.back());
  TensorView view = {tensor->bytes.data(), row_bytes, tensor->type,
                     static_cast<int>(std::ssize(tensor->bytes) / row_bytes),
                     static_cast<int>(shape.back())};
  if (shape.size() == 2 && TakesScale(name) && Find(ScaleName(name)) != nullptr) {
    const TensorView scale = Vector(ScaleName(name), 1);
    if (status().ok()) view.scale = ReadFloats(scale).front();
  }
  return view;
}

TensorView ModelReader::Vector(std::string_view name, int size) {
  const TensorView vector = Read(name, {size});
  RequireOfTensors(IsWideFloat(vector.type),
                   "tensor %s is %s, but a vector must be F32, F16 or BF16", Quoted(name),
                   FormatOf(vector.type).name);
  return vector;
}

TensorView ModelReader::Indices(std::string_view name, int rows, int columns, int end) {
  const TensorView table = Read(name, {rows, columns}, true);
  for (int64_t offset = 0; offset < table.bytes() && status_.ok(); offset += sizeof(int32_t)) {
    int32_t index = 0;
    std::memcpy(&index, table.data + offset, sizeof(index));
    if (index >= 0 && index < end) continue;
    status_ = Invalid("tensor %s holds %d, outside 0 to %d", Quoted(name), index, end - 1);
  }
  return table;
}

void ModelReader::Ignore(std::string_view name) {
  if (const Tensor* tensor = Find(name)) read_.insert(tensor);
  if (const Tensor* scale = Find(ScaleName(name))) read_.insert(scale);
}

bool ModelReader::HasTensors(std::string_view prefix) const {
  return std::ranges::any_of(files_.tensors,
                             [&](const auto& tensor) { return tensor.first.starts_with(prefix); });
}

void ModelReader::RequireAllTensorsRead() {
  for (const auto& [name, tensor] : files_.tensors) {
    if (read_.contains(&tensor) || IsSpare(name, gguf())) continue;
    const char* reason = name.ends_with(".bias")    ? ": biases are not supported"
                         : name.ends_with(".scale") ? ": Yoke cannot scale that tensor"
                                                    : "";
    status_.Update(Invalid(
        "unknown tensor %s for the architecture %s%s", Quoted(name),
        std::string(gguf() ? family_.architecture : family_.hugging_face.model_type), reason));
    return;
  }
}

}  // namespace yoke

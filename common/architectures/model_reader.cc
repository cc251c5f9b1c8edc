#include "common/architectures/model_reader.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "absl/strings/str_join.h"

namespace yoke {

ModelReader::ModelReader(const ModelFiles& files, const Naming& naming)
    : files_(files), naming_(naming) {
  if (gguf()) keys_.prefix = std::string(naming.dialect->name) + ".";
}

template <typename T>
T ModelReader::ValueOr(absl::StatusOr<T> result, T otherwise) {
  status_.Update(result.status());
  return std::move(result).value_or(std::move(otherwise));
}

bool ModelReader::Has(std::string_view key) const {
  return !key.empty() && files_.metadata.Has(Key(key));
}

int64_t ModelReader::Integer(std::string_view key, std::optional<int> fallback, int otherwise) {
  const auto list = files_.metadata.Integers(Use(key));
  if (!list.ok() || list->empty()) {
    return ValueOr<int64_t>(files_.metadata.Integer(Key(key), fallback), otherwise);
  }
  const auto [least, most] = std::ranges::minmax(*list);
  Require(least == most, "%s holds both %d and %d, but Yoke needs one value for all layers",
          Key(key), least, most);
  return most;
}

int ModelReader::Within(std::string_view key, int least, int most, std::optional<int> fallback) {
  const int64_t value = Integer(key, fallback, least);
  const bool fits = value >= least && value <= most;
  Require(fits, "%s is %d, but Yoke supports %d to %d", Key(key), value, least, most);
  return fits ? static_cast<int>(value) : least;
}

int ModelReader::Width(std::string_view key) {
  const int width = Count(key, kMaxWidth);
  Require(width % kGroupWeights == 0, "%s is %d, but must be a multiple of %d", Key(key), width,
          kGroupWeights);
  return width;
}

int ModelReader::HeadWidth(std::string_view key, std::span<const int> widths,
                           std::optional<int> fallback) {
  const int width = Count(key, kMaxWidth, fallback);
  const bool fits = std::ranges::count(widths, width) != 0;
  Require(fits, "the heads are %d wide (%s), but Yoke supports %s", width, Key(key),
          absl::StrJoin(widths, " and "));
  return fits ? width : widths.front();
}

double ModelReader::Positive(std::string_view key, std::optional<double> fallback) {
  const double value = ValueOr(files_.metadata.Number(Use(key), fallback), 1.0);
  const bool fits =
      value >= std::numeric_limits<float>::min() && value <= std::numeric_limits<float>::max();
  Require(fits, "%s is %g, but must be positive and finite", Key(key), value);
  return fits ? value : 1;
}

double ModelReader::Number(std::string_view key, double fallback) {
  return ValueOr(files_.metadata.Number(Use(key), fallback), fallback);
}

bool ModelReader::Flag(std::string_view key, bool fallback) {
  return ValueOr(files_.metadata.Flag(Use(key), fallback), fallback);
}

std::string ModelReader::Text(std::string_view key, const std::string& fallback) {
  return ValueOr(files_.metadata.Text(Use(key), fallback), fallback);
}

std::span<const std::string> ModelReader::Texts(std::string_view key) {
  if (!Has(key)) return {};
  return ValueOr(files_.metadata.Texts(Use(key)), {});
}

template <typename T>
std::vector<T> ModelReader::List(std::string_view key, size_t count) {
  const auto found = files_.metadata.values().find(Use(key));
  const Metadata::Value* value = found == files_.metadata.values().end() ? nullptr : &found->second;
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
  return ValueOr(files_.metadata.Integers(Use(key)), {});
}

void ModelReader::RefuseUnsupportedSettings() {
  status_.Update(yoke::RefuseUnsupportedSettings(files_, keys_));
}

const Tensor* ModelReader::Find(std::string_view name) const {
  const auto found = files_.tensors.find(name);
  return found == files_.tensors.end() ? nullptr : &found->second;
}

int ModelReader::RowsOf(std::string_view name) const {
  const int64_t rows = DimensionsOf(name) > 0 ? Find(name)->shape[0] : 1;
  return static_cast<int>(std::min<int64_t>(rows, std::numeric_limits<int>::max()));
}

size_t ModelReader::DimensionsOf(std::string_view name) const {
  const Tensor* tensor = Find(name);
  return tensor == nullptr ? 0 : tensor->shape.size();
}

Window ModelReader::Read(std::string_view name, const std::vector<int64_t>& shape, bool integers) {
  if (!status_.ok()) return {};
  const Tensor* tensor = Find(name);
  if (tensor == nullptr) {
    status_ = Invalid("tensor %s is missing", Quoted(name));
    return {};
  }
  if (tensor->holds_integers != integers) {
    status_ = Invalid("tensor %s must %shold integers (I32)", Quoted(name), integers ? "" : "not ");
    return {};
  }
  if (tensor->shape != shape) {
    status_ = Invalid("tensor %s has the shape %s, but the model's settings call for %s",
                      Quoted(name), ShapeText(tensor->shape), ShapeText(shape));
    return {};
  }
  read_.insert(tensor);
  const int64_t row_bytes = WeightBytes(tensor->type, shape.back());
  return {tensor->bytes.data(), row_bytes, tensor->type,
          static_cast<int>(std::ssize(tensor->bytes) / row_bytes), static_cast<int>(shape.back())};
}

Window ModelReader::Vector(std::string_view name, int size) {
  const Window vector = Read(name, {size});
  Require(IsFloat(vector.type), "tensor %s is %s, but a vector must be F32, F16 or BF16",
          Quoted(name), FormatOf(vector.type).name);
  return vector;
}

Window ModelReader::Matrix(std::string_view name, int rows, int columns) {
  return Read(name, {rows, columns});
}

Window ModelReader::Stack(std::string_view name, int count, int rows, int columns) {
  return Read(name, {count, rows, columns});
}

Window ModelReader::Filters(std::string_view name, int count, int channels, int side) {
  const Window lines = Read(name, {count, channels, side, side});
  if (lines.empty()) return lines;
  return {lines.data, lines.row_stride_bytes * channels * side, lines.type, count,
          channels * side * side};
}

Window ModelReader::Vectors(std::string_view name, int count, int size) {
  return DimensionsOf(name) == 2 ? Matrix(name, count, size) : Vector(name, count * size);
}

Window ModelReader::Matrices(std::string_view name, int count, int rows, int columns) {
  return DimensionsOf(name) == 3 ? Stack(name, count, rows, columns)
                                 : Matrix(name, count * rows, columns);
}

Window ModelReader::Indices(std::string_view name, int rows, int columns, int end) {
  const Window table = Read(name, {rows, columns}, true);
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
}

bool ModelReader::HasTensors(const Prefix& prefix) const {
  return std::ranges::any_of(
      files_.tensors, [&](const auto& tensor) { return tensor.first.starts_with(prefix.text); });
}

void ModelReader::RequireAllTensorsRead() {
  for (const auto& [name, tensor] : files_.tensors) {
    // Old checkpoints store this table, which Transformers too computes from the settings.
    if (read_.contains(&tensor) || (!gguf() && name.ends_with(".rotary_emb.inv_freq"))) continue;
    status_.Update(Invalid("unknown tensor %s for the architecture %s%s", Quoted(name),
                           std::string(naming_.dialect->name),
                           name.ends_with(".bias") ? ": biases are not supported" : ""));
    return;
  }
}

}  // namespace yoke

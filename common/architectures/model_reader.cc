#include "common/architectures/model_reader.h"

#include <limits>

namespace yoke {

ModelReader::ModelReader(const ModelFiles& files, const Naming& naming)
    : files_(files), naming_(naming) {
  if (gguf()) key_prefix_ = std::string(naming.dialect->name) + ".";
}

template <typename T>
T ModelReader::ValueOr(absl::StatusOr<T> result, T otherwise) {
  status_.Update(result.status());
  return std::move(result).value_or(std::move(otherwise));
}

bool ModelReader::Has(std::string_view key) const {
  return !key.empty() && files_.metadata.Has(Key(key));
}

int ModelReader::Count(std::string_view key, int most, std::optional<int> fallback) {
  const auto value = ValueOr<int64_t>(files_.metadata.Integer(Key(key), fallback), 1);
  const bool fits = value >= 1 && value <= most;
  Require(fits, "%s is %d, but Yoke supports 1 to %d", Key(key), value, most);
  return fits ? static_cast<int>(value) : 1;
}

double ModelReader::Positive(std::string_view key, std::optional<double> fallback) {
  const double value = ValueOr(files_.metadata.Number(Key(key), fallback), 1.0);
  const bool fits =
      value >= std::numeric_limits<float>::min() && value <= std::numeric_limits<float>::max();
  Require(fits, "%s is %g, but must be positive and finite", Key(key), value);
  return fits ? value : 1;
}

double ModelReader::Number(std::string_view key, double fallback) {
  return ValueOr(files_.metadata.Number(Key(key), fallback), fallback);
}

bool ModelReader::Flag(std::string_view key, bool fallback) {
  return ValueOr(files_.metadata.Flag(Key(key), fallback), fallback);
}

std::string ModelReader::Text(std::string_view key, const std::string& fallback) {
  return ValueOr(files_.metadata.Text(Key(key), fallback), fallback);
}

std::span<const std::string> ModelReader::Texts(std::string_view key) {
  if (!Has(key)) return {};
  return ValueOr(files_.metadata.Texts(Key(key)), {});
}

const Tensor* ModelReader::Find(std::string_view name) const {
  const auto found = files_.tensors.find(name);
  return found == files_.tensors.end() ? nullptr : &found->second;
}

Window ModelReader::Read(std::string_view name, const std::vector<int64_t>& shape) {
  if (!status_.ok()) return {};
  const Tensor* tensor = Find(name);
  if (tensor == nullptr) {
    status_ = Invalid("tensor %s is missing", Quoted(name));
    return {};
  }
  if (tensor->holds_integers) {
    status_ = Invalid("tensor %s holds integers, but must hold weights", Quoted(name));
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

void ModelReader::RequireAllTensorsRead() {
  for (const auto& [name, tensor] : files_.tensors) {
    // Old checkpoints store this table, which Transformers too computes from the settings.
    if (read_.contains(&tensor) || name.ends_with(".rotary_emb.inv_freq")) continue;
    status_.Update(Invalid("unknown tensor %s for the architecture %s%s", Quoted(name),
                           std::string(naming_.dialect->name),
                           name.ends_with(".bias") ? ": biases are not supported" : ""));
    return;
  }
}

}  // namespace yoke

#include "common/files/tensor.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/files/errors.h"
#include "common/files/metadata.h"

namespace yoke {

absl::StatusOr<int64_t> TensorBytes(const std::string& name, WeightType type,
                                    std::span<const int64_t> shape) {
  constexpr int64_t kMaxWeights = int64_t{1} << 48;
  int64_t weights = 1;
  for (const int64_t dimension : shape) {
    if (dimension <= 0 || dimension > kMaxWeights / weights) {
      return Invalid("tensor %s has the impossible shape %s", Quoted(name), ShapeText(shape));
    }
    weights *= dimension;
  }
  const WeightFormat format = FormatOf(type);
  const int64_t row_weights = shape.empty() ? 1 : shape.back();
  if (row_weights % format.block_weights != 0) {
    return Invalid("tensor %s has rows of %d weights, which do not fill %s blocks of %d",
                   Quoted(name), row_weights, format.name, format.block_weights);
  }
  return WeightBytes(type, weights);
}

absl::Status CheckDisjoint(const Tensors& tensors) {
  std::vector<const Tensors::value_type*> order;
  order.reserve(tensors.size());
  for (const auto& entry : tensors) order.push_back(&entry);
  std::ranges::sort(order, {}, [](const auto* entry) { return entry->second.bytes.data(); });
  for (size_t i = 1; i < order.size(); ++i) {
    const auto& [name, tensor] = *order[i - 1];
    if (tensor.bytes.data() + tensor.bytes.size() > order[i]->second.bytes.data()) {
      return Invalid("the file is corrupt: tensors %s and %s overlap", Quoted(name),
                     Quoted(order[i]->first));
    }
  }
  return absl::OkStatus();
}

std::string ShapeText(std::span<const int64_t> shape) {
  return "[" + absl::StrJoin(shape, ", ") + "]";
}

}  // namespace yoke

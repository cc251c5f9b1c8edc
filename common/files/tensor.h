// Tensors as they lie in a mapped file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "common/base/weight_type.h"

namespace yoke {

struct Tensor {
  WeightType type = WeightType::kF32;
  std::vector<int64_t> shape;  // Outermost first in every format, so the row length is last.
  std::span<const std::byte> bytes;
  bool holds_integers = false;  // Of 32 bits. `type` is then F32, for their size.
};

using Tensors = std::map<std::string, Tensor, std::less<>>;

// The size of the tensor `name`. Fails if a dimension is not positive, if the size is absurd, or if
// a row does not fill whole blocks.
absl::StatusOr<int64_t> TensorBytes(const std::string& name, WeightType type,
                                    std::span<const int64_t> shape);

// Fails if two of one file's tensors share bytes.
absl::Status CheckDisjoint(const Tensors& tensors);

// As in "[512, 64]".
std::string ShapeText(std::span<const int64_t> shape);

}  // namespace yoke

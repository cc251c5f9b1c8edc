// Views of the weight matrices in a model's files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/base/weight_type.h"

namespace yoke {

// begin <= i < end.
struct Interval {
  int begin = 0;
  int end = 0;

  int size() const { return end - begin; }
  bool empty() const { return end == begin; }
  Interval operator*(int factor) const { return {begin * factor, end * factor}; }
  Interval operator+(int shift) const { return {begin + shift, end + shift}; }
  bool operator==(const Interval&) const = default;
};

// A matrix in the file's block layout, perhaps part of a larger one. A vector has one row, and a
// tensor that the model lacks has none.
struct TensorView {
  const std::byte* data = nullptr;
  int64_t row_stride_bytes = 0;
  WeightType type = WeightType::kF32;
  int rows = 0;     // Outputs.
  int columns = 0;  // Inputs.
  float scale = 1;  // The matrix is its stored weights times this.

  bool empty() const { return rows == 0 || columns == 0; }
  int64_t bytes() const { return rows * WeightBytes(type, columns); }

  // Any part of an empty view is empty.
  TensorView CutRows(Interval part) const {
    if (empty()) return {};
    return {
        data + part.begin * row_stride_bytes, row_stride_bytes, type, part.size(), columns, scale};
  }

  // Both ends of `part` are multiples of CutWeights(type).
  TensorView CutColumns(Interval part) const {
    if (empty()) return {};
    return {data + WeightBytes(type, part.begin), row_stride_bytes, type, rows, part.size(), scale};
  }
};

// The first row of `vector`, whose type IsWideFloat.
std::vector<float> ReadFloats(const TensorView& vector);

}  // namespace yoke

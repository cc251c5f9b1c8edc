// What a family and its blocks read one layer through.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "common/model/model_reader.h"
#include "common/model/model_spec.h"

namespace yoke {

struct LayerReader {
  ModelReader& file;
  const ModelSpec& model;  // With its settings, and as many layers as it will have.
  int index = 0;           // That of the MTP head's layer follows the model's last.
  bool is_draft = false;

  // The full name of one of the layer's tensors.
  std::string operator()(std::string_view name) const {
    return file.LayerPrefix(index)(file.Local(name));
  }

  bool Has(std::string_view name) const { return file.Find((*this)(name)) != nullptr; }
  TensorView Vector(std::string_view name, int size) const {
    return file.Vector((*this)(name), size);
  }
  TensorView Matrix(std::string_view name, int rows, int columns) const {
    return file.Matrix((*this)(name), rows, columns);
  }

  // See ModelReader::JoinedMatrices.
  template <size_t kCount>
  std::array<TensorView, kCount> Matrices(std::string_view joined,
                                          ModelReader::Part (&&parts)[kCount], int columns) const {
    for (ModelReader::Part& part : parts) part.name = (*this)(part.name);
    return file.JoinedMatrices((*this)(joined), parts, columns);
  }

  // The layer's member of a setting that is listed by layer. The MTP head gets the last layer's.
  template <typename T>
  T Listed(std::string_view key) const {
    const size_t layers = model.layers.size();
    return file.List<T>(key, layers)[std::min<size_t>(index, layers - 1)];
  }
};

// A single residual stream, of which the block reads the RMS norm with the weights `name`.
inline Residual PreNorm(const LayerReader& layer, std::string_view name) {
  return {.norm = layer.Vector(name, layer.model.hidden)};
}

}  // namespace yoke

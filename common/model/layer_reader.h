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
  std::string prefix = file.LayerPrefix(index);  // Of its tensors' names.

  // The full name of one of the layer's tensors.
  std::string operator()(std::string_view name) const {
    return prefix + std::string(file.Local(name));
  }
  // Reads the tensors whose full names start with `start`.
  LayerReader Under(std::string start) const {
    return {file, model, index, is_draft, std::move(start)};
  }

  bool Has(std::string_view name) const { return file.Find((*this)(name)) != nullptr; }
  TensorView Vector(std::string_view name, int size) const {
    return file.Vector((*this)(name), size);
  }
  TensorView Matrix(std::string_view name, int rows, int columns) const {
    return file.Read((*this)(name), {rows, columns});
  }
  // A vector of the hidden width for each of `count` streams, with or without a dimension for them.
  TensorView Vectors(std::string_view name, int count) const {
    return file.ShapeOf((*this)(name)).size() == 2 ? Matrix(name, count, model.hidden)
                                                   : Vector(name, count * model.hidden);
  }

  // Matrices with the same input, by name and rows. Some files stack them in the tensor `joined`.
  template <size_t kCount>
  std::array<TensorView, kCount> Matrices(std::string_view joined,
                                          const std::pair<std::string, int> (&parts)[kCount],
                                          int columns) const {
    std::array<Interval, kCount> ranges;
    for (size_t i = 0; i < kCount; ++i) {
      ranges[i] = Interval{0, parts[i].second} + (i > 0 ? ranges[i - 1].end : 0);
    }
    std::array<TensorView, kCount> views;
    for (size_t i = 0; i < kCount; ++i) {
      views[i] = Has(joined) ? Matrix(joined, ranges.back().end, columns).CutRows(ranges[i])
                             : Matrix(parts[i].first, parts[i].second, columns);
    }
    return views;
  }

  // The layer's member of a setting that is listed by layer. The MTP head gets the last layer's.
  template <typename T>
  T Listed(std::string_view key) const {
    const size_t layers = model.layers.size();
    return file.List<T>(key, layers)[std::min<size_t>(index, layers - 1)];
  }
  // A setting that lists some of the layers, or none if it is absent.
  std::span<const int64_t> LayersIn(std::string_view key) const {
    const std::span<const int64_t> list = file.Integers(key);
    file.Require(
        list.empty() || (list.front() >= 0 && list.back() < std::ssize(model.layers) &&
                         std::ranges::adjacent_find(list, std::greater_equal()) == list.end()),
        "%s must list some of the %d layers in ascending order", file.Key(key),
        model.layers.size());
    return list;
  }
};

// A single residual stream, of which the block reads the RMS norm with the weights `name`.
inline Residual PreNorm(const LayerReader& layer, std::string_view name) {
  return {.norm = layer.Vector(name, layer.model.hidden)};
}

}  // namespace yoke

// Checked access to a model's settings and tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/architectures/architecture.h"
#include "common/architectures/window.h"
#include "common/files/errors.h"
#include "common/files/unread_settings.h"

namespace yoke {

// Far beyond any real model, and small enough that no product of them overflows.
inline constexpr int kMaxHeads = 1024;
inline constexpr int kMaxWidth = 1 << 18;

// The common start of some tensors' names.
struct Prefix {
  std::string text;

  std::string operator()(std::string_view name) const { return text + std::string(name); }
  Prefix Numbered(std::string_view name, size_t number) const {
    return {(*this)(name) + std::to_string(number) + "."};
  }
};

// Remembers its first failure, so that a description reads straight through and checks status()
// between stages. After a failure, results are harmless but meaningless.
class ModelReader {
 public:
  ModelReader(const ModelFiles& files, const Naming& naming);

  const Naming& naming() const { return naming_; }
  bool gguf() const { return files_.format == ModelFormat::kGguf; }
  const absl::Status& status() const { return status_; }

  template <typename... Args>
  void Require(bool condition, const absl::FormatSpec<Args...>& format, const Args&... args) {
    if (!condition) status_.Update(Invalid(format, args...));
  }

  // The full name of the setting `key`.
  std::string Key(std::string_view key) const { return keys_.prefix + std::string(key); }

  // Settings. Those without a fallback must be present. Whoever reads one must follow it or fail.
  bool Has(std::string_view key) const;
  // A list by layer counts if its members are equal.
  int Within(std::string_view key, int least, int most, std::optional<int> fallback = {});
  int Count(std::string_view key, int most, std::optional<int> fallback = {}) {
    return Within(key, 1, most, fallback);
  }
  int Width(std::string_view key);  // Of a matrix's input.
  int HeadWidth(std::string_view key, std::span<const int> widths,
                std::optional<int> fallback = {});
  double Positive(std::string_view key, std::optional<double> fallback = {});
  double Number(std::string_view key, double fallback);
  bool Flag(std::string_view key, bool fallback);
  std::string Text(std::string_view key, const std::string& fallback);
  std::span<const std::string> Texts(std::string_view key);  // Empty if absent.
  std::span<const int64_t> Integers(std::string_view key);   // Likewise.
  // The first `count` of a list of int64_t or double. A lone value stands for all of them.
  template <typename T>
  std::vector<T> List(std::string_view key, size_t count);

  // See unread_settings.h.
  void RefuseUnsupportedSettings();
  std::vector<std::string> UnknownSettings() const { return FindUnknownSettings(files_, keys_); }

  // Null if the model has no such tensor.
  const Tensor* Find(std::string_view name) const;
  // A matrix's rows, or 1 if there is no such tensor.
  int RowsOf(std::string_view name) const;

  // Tensors, which must be present and have the given shape.
  Window Vector(std::string_view name, int size);
  Window Matrix(std::string_view name, int rows, int columns);
  // `count` matrices, as the rows of one.
  Window Stack(std::string_view name, int count, int rows, int columns);
  // Square filters, each as a row.
  Window Filters(std::string_view name, int count, int channels, int side);

  // These two take a tensor with or without a dimension for `count`.
  Window Vectors(std::string_view name, int count, int size);
  Window Matrices(std::string_view name, int count, int rows, int columns);
  // Rows of int32 values, each from 0 to `end` - 1.
  Window Indices(std::string_view name, int rows, int columns, int end);

  bool HasTensors(const Prefix& prefix) const;
  bool WasRead(const Tensor& tensor) const { return read_.contains(&tensor); }
  // Accepts a tensor, if there is one, that Yoke knows and has no use for.
  void Ignore(std::string_view name);

  // Fails if the files hold a tensor that nobody asked for.
  void RequireAllTensorsRead();

 private:
  template <typename T>
  T ValueOr(absl::StatusOr<T> result, T otherwise);
  // Key(key), which from now on counts as read.
  const std::string& Use(std::string_view key) { return *keys_.names.insert(Key(key)).first; }
  int64_t Integer(std::string_view key, std::optional<int> fallback, int otherwise);
  Window Read(std::string_view name, const std::vector<int64_t>& shape, bool integers = false);
  size_t DimensionsOf(std::string_view name) const;

  const ModelFiles& files_;
  Naming naming_;
  ReadKeys keys_;
  std::set<const Tensor*> read_;
  absl::Status status_;
};

}  // namespace yoke

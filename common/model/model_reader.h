// Checked access to a model's settings and tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/op_limits.h"
#include "common/files/errors.h"
#include "common/files/model_files.h"
#include "common/files/unread_settings.h"
#include "common/program/tensor_view.h"

namespace yoke {

struct Family;

// Far beyond any real model, and small enough that no product of them overflows.
inline constexpr int kMaxHeads = 1024;
inline constexpr int kMaxWidth = 1 << 18;

// Remembers its first failure, so that a description reads straight through and checks status() at
// the end. After a failure, results are harmless but meaningless.
class ModelReader {
 public:
  // The two differ for a draft head in a file of its own. All three must outlive the reader.
  ModelReader(const ModelFiles& settings, const ModelFiles& tensors, const Family& family);

  bool gguf() const { return files_.format == ModelFormat::kGguf; }
  // A wrong setting is the likely cause of a tensor's failure, so it is reported first.
  const absl::Status& status() const { return settings_status_.ok() ? status_ : settings_status_; }
  const absl::Status& settings_status() const { return settings_status_; }

  template <typename... Args>
  void Require(bool condition, const absl::FormatSpec<Args...>& format, const Args&... args) {
    if (!condition) settings_status_.Update(Invalid(format, args...));
  }
  // For a condition that a missing tensor can break.
  template <typename... Args>
  void RequireOfTensors(bool condition, const absl::FormatSpec<Args...>& format,
                        const Args&... args) {
    if (!condition) status_.Update(Invalid(format, args...));
  }

  // What these files call the setting or tensor that GGUF calls `name`. Functions that take a
  // setting's key apply it, and those that take a tensor's name do not.
  std::string_view Local(std::string_view name) const;
  // The full name of the setting `key`.
  std::string Key(std::string_view key) const { return keys_.prefix + std::string(Local(key)); }
  std::string LayerPrefix(size_t index) const {
    return std::string(Local("blk.")) + std::to_string(index) + ".";
  }

  // Settings. Those without a fallback must be present. Whoever reads one must follow it or fail.
  bool Has(std::string_view key) const;
  // A list by layer gives the member of `layer`. Without that, its members must be equal.
  int Within(std::string_view key, int least, int most, std::optional<int> fallback = {},
             std::optional<size_t> layer = {});
  int Count(std::string_view key, int most, std::optional<int> fallback = {}) {
    return Within(key, 1, most, fallback);
  }
  int Width(std::string_view key, std::optional<size_t> layer = {});  // Of a matrix's input.
  int HeadWidth(std::string_view key, std::span<const int> widths,
                std::optional<int> fallback = {});
  int HeadDim(int hidden);  // Of attention.
  double Positive(std::string_view key, std::optional<double> fallback = {});
  double Number(std::string_view key, double fallback);
  // For a setting that may be absent or 0, both of which mean the usual.
  void RefuseOtherThan(std::string_view key, double usual);
  bool Flag(std::string_view key, bool fallback);
  std::string Text(std::string_view key, const std::string& fallback);
  std::span<const std::string> Texts(std::string_view key);  // Empty if absent.
  std::span<const int64_t> Integers(std::string_view key);   // Likewise.
  // The first `count` of a list of int64_t or double. A lone value stands for all of them.
  template <typename T>
  std::vector<T> List(std::string_view key, size_t count);

  // See unread_settings.h.
  void RefuseUnsupportedSettings();
  std::vector<std::string> UnknownSettings() const { return FindUnknownSettings(settings_, keys_); }

  // Null if the model has no such tensor.
  const Tensor* Find(std::string_view name) const;
  // Outermost dimension first, or empty if there is no such tensor.
  std::span<const int64_t> ShapeOf(std::string_view name) const;
  // A matrix's rows, or 1 if there is no such tensor.
  int RowsOf(std::string_view name) const;

  // Tensors, which must be present and have the given shape. Its last dimension gives the columns,
  // and the others together the rows. A projection comes with its `.scale` tensor, if it has one.
  TensorView Read(std::string_view name, const std::vector<int64_t>& shape, bool integers = false);
  TensorView Vector(std::string_view name, int size);
  // Rows of int32 values, each from 0 to `end` - 1.
  TensorView Indices(std::string_view name, int rows, int columns, int end);

  bool HasTensors(std::string_view prefix) const;
  bool WasRead(const Tensor& tensor) const { return read_.contains(&tensor); }
  // Accepts a tensor, if there is one, that Yoke knows and has no use for, and its scale.
  void Ignore(std::string_view name);

  // Fails if the files hold a tensor that nobody asked for.
  void RequireAllTensorsRead();

 private:
  template <typename T>
  T ValueOr(absl::StatusOr<T> result, T otherwise);
  // Key(key), which from now on counts as read.
  const std::string& Use(std::string_view key) { return *keys_.names.insert(Key(key)).first; }

  const ModelFiles& settings_;
  const ModelFiles& files_;
  const Family& family_;
  ReadKeys keys_;
  std::set<const Tensor*> read_;
  absl::Status settings_status_;
  absl::Status status_;  // Of the tensors.
};

}  // namespace yoke

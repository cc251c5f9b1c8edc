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

namespace yoke {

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
  std::string Key(std::string_view key) const { return key_prefix_ + std::string(key); }

  // Settings. Those without a fallback must be present.
  bool Has(std::string_view key) const;
  int Count(std::string_view key, int most, std::optional<int> fallback = {});  // 1 to `most`.
  double Positive(std::string_view key, std::optional<double> fallback = {});
  double Number(std::string_view key, double fallback);
  bool Flag(std::string_view key, bool fallback);
  std::string Text(std::string_view key, const std::string& fallback);
  std::span<const std::string> Texts(std::string_view key);  // Empty if absent.

  // Null if the model has no such tensor.
  const Tensor* Find(std::string_view name) const;

  // Tensors, which must be present and have the given shape.
  Window Vector(std::string_view name, int size);
  Window Matrix(std::string_view name, int rows, int columns);
  // `count` matrices, as the rows of one.
  Window Stack(std::string_view name, int count, int rows, int columns);

  // Fails if the files hold a tensor that nobody asked for.
  void RequireAllTensorsRead();

 private:
  template <typename T>
  T ValueOr(absl::StatusOr<T> result, T otherwise);
  Window Read(std::string_view name, const std::vector<int64_t>& shape);

  const ModelFiles& files_;
  Naming naming_;
  std::string key_prefix_;
  std::set<const Tensor*> read_;
  absl::Status status_;
};

}  // namespace yoke

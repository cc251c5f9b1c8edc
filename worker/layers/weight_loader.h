// Copies weights from a model's files to their places in a rank's memory.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "common/architectures/rank_layout.h"
#include "kernels/backend.h"

namespace yoke {

// Called often while weights load.
using LoadProgress = std::function<void(int64_t loaded_bytes, int64_t total_bytes)>;

inline HostMatrix ToHostMatrix(const Window& window) {
  return {window.data, window.row_stride_bytes, window.type, window.rows, window.columns};
}

// The width of their products, side by side.
inline int RowsOf(std::span<const Matrix> matrices) {
  int rows = 0;
  for (const Matrix& matrix : matrices) rows += matrix.rows;
  return rows;
}

// Keeps only a little of the files resident at a time. A failed copy shows at the next fence.
class WeightLoader {
 public:
  // `total_bytes` are all that the rank loads. `progress` may be null. All arguments must outlive
  // the loader.
  WeightLoader(const ModelFiles& files, Backend& backend, std::byte* memory, int64_t total_bytes,
               const LoadProgress& progress)
      : files_(files),
        backend_(backend),
        memory_(memory),
        total_bytes_(total_bytes),
        progress_(progress) {}

  // Empty weights give an empty matrix, and a null vector.
  Matrix LoadMatrix(const Placed& weights);
  Matrix LoadMatrix(const Window& source, std::byte* destination);
  // Less the empty ones.
  std::vector<Matrix> LoadMatrices(std::initializer_list<const Placed*> weights);
  const float* LoadVector(const Placed& weights, float scale = 1);
  const int32_t* LoadIndices(const Placed& table);

  const std::byte* AddressOf(const Placed& weights) const {
    return weights.source.empty() ? nullptr : memory_ + weights.offset_bytes;
  }

  template <typename T>
  const T* Store(std::span<const T> values, int64_t offset_bytes) {
    backend_.CopyIn(std::as_bytes(values).data(), memory_ + offset_bytes,
                    static_cast<int64_t>(values.size_bytes()));
    return reinterpret_cast<const T*>(memory_ + offset_bytes);
  }

  // Counts bytes that were read from the files by other means.
  void NoteLoaded(int64_t bytes);

  // Releases the last of the files' pages, and reports the load as complete.
  void Finish();

 private:
  void ReleasePages();

  const ModelFiles& files_;
  Backend& backend_;
  std::byte* memory_;
  int64_t total_bytes_;
  const LoadProgress& progress_;
  int64_t loaded_bytes_ = 0;
  int64_t resident_bytes_ = 0;
};

}  // namespace yoke

// Copies weights from a model's files to their places in a rank's memory.
#pragma once

#include <cstdint>
#include <functional>

#include "common/files/model_files.h"
#include "common/program/weights.h"
#include "kernels/backend.h"

namespace yoke {

// Called often while weights load.
using LoadProgress = std::function<void(int64_t loaded_bytes, int64_t total_bytes)>;

inline HostMatrix ToHostMatrix(const TensorView& view) {
  return {view.data, view.row_stride_bytes, view.type, view.rows, view.columns};
}

// Without slots or biases.
inline Experts ShapeOfExperts(const op::ExpertSlot& slot, const SwiGluForm& activation) {
  return {.gate = {slot.gate.offset_bytes, slot.gate.type},
          .up = {slot.up.offset_bytes, slot.up.type},
          .down = {slot.down.offset_bytes, slot.down.type},
          .width = slot.gate.rows,
          .activation = activation};
}

// Keeps only a little of the files resident at a time. A failed copy shows at the next fence.
class WeightLoader {
 public:
  // `total_bytes` are all that the rank loads. `progress` may be null. All arguments must outlive
  // the loader.
  WeightLoader(const ModelFiles& files, Backend& backend, int64_t total_bytes,
               const LoadProgress& progress)
      : files_(files), backend_(backend), total_bytes_(total_bytes), progress_(progress) {}

  // Fills the two allocations. Offloaded experts are left to the tiers.
  void Load(const WeightsLayout& layout, std::byte* device, std::byte* host);

  // Counts bytes that were read from the files by other means.
  void NoteLoaded(int64_t bytes);

  // Releases the last of the files' pages, and reports the load as complete.
  void Finish();

 private:
  void LoadMatrix(const TensorView& source, std::byte* destination);
  void LoadFloats(const TensorView& source, float scale, std::byte* destination);
  void LoadExperts(const ExpertShard& shard, std::byte* device);
  void ReleasePages();

  const ModelFiles& files_;
  Backend& backend_;
  int64_t total_bytes_;
  const LoadProgress& progress_;
  int64_t loaded_bytes_ = 0;
  int64_t resident_bytes_ = 0;
};

}  // namespace yoke

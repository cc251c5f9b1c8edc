// Turns an image into rows that take the place of embedded tokens.
#pragma once

#include <string_view>

#include "common/model/vision_layout.h"
#include "worker/runner/runner.h"

namespace yoke {

class VisionEncoder {
 public:
  // `memory` is zeroed and has `layout.bytes`. It, the weights and the back end must outlive the
  // encoder.
  VisionEncoder(Backend& backend, WeightMemory weights, const VisionShape& shape,
                VisionLayout layout, std::byte* memory)
      : backend_(backend),
        weights_(weights),
        shape_(shape),
        layout_(std::move(layout)),
        memory_(memory) {}

  // `pixels` are on the host. `out` gets a row for each token. Leaves the back end working in the
  // encoder's memory.
  void Encode(ImageGrid grid, std::string_view pixels, Rows out) const;

 private:
  // A row of the ops stands for `row_patches` patches.
  void RunInBands(std::span<const Op> ops, int row_patches, ImageGrid grid, Rows out) const;

  template <typename T>
  T* At(int64_t offset_bytes) const {
    return reinterpret_cast<T*>(memory_ + offset_bytes);
  }

  Backend& backend_;
  WeightMemory weights_;
  VisionShape shape_;
  VisionLayout layout_;
  std::byte* memory_;
};

}  // namespace yoke

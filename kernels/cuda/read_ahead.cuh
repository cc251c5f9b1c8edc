// Without programmatic dependent launch, VRAM would be idle from a kernel's last load until the
// next kernel's first. So a kernel's last blocks bring the next one's weights into the L2 cache.
#pragma once

#include <algorithm>

#include "kernels/cuda/launcher.h"
#include "kernels/cuda/primitives.cuh"

namespace yoke::cuda {

class ReadAhead {
 public:
  ReadAhead() = default;

  // Of the weights that the launcher expects, for a grid of so many blocks.
  static ReadAhead ByLastWave(Launcher& launcher, int grid_blocks) {
    const std::span<const std::byte> weights = launcher.TakeNextWeights();
    const int blocks = std::min(grid_blocks, launcher.traits().multiprocessors);
    return {reinterpret_cast<int64_t>(weights.data()),
            std::min<int64_t>(std::ssize(weights), launcher.traits().read_ahead_bytes()),
            grid_blocks - blocks, blocks};
  }

  // Of the same part of each of several experts' slots, each of which has `blocks` blocks.
  static ReadAhead InSlots(const Launcher& launcher, int blocks, int experts, int64_t offset_bytes,
                           int64_t bytes) {
    const DeviceTraits& traits = launcher.traits();
    const int last = std::clamp(traits.multiprocessors / blocks, 1, experts);
    return {offset_bytes, std::min<int64_t>(bytes, traits.read_ahead_bytes() / last),
            (experts - last) * blocks, blocks};
  }

  // Every thread calls this once the block's own loads are done.
  YOKE_DEVICE void Start(const std::byte* slot = nullptr) const {
    if (bytes_ == 0) return;
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x - first_block_;
    if (block < 0) return;
    PrefetchToL2(block % blocks_ * blockDim.x + threadIdx.x, blocks_ * blockDim.x,
                 {slot + address_, bytes_});
  }

 private:
  ReadAhead(int64_t address, int64_t bytes, int first_block, int blocks)
      : address_(address),
        bytes_(static_cast<int>(bytes)),
        first_block_(first_block),
        blocks_(blocks) {}

  int64_t address_ = 0;
  int bytes_ = 0;
  int first_block_ = 0;
  int blocks_ = 0;
};

}  // namespace yoke::cuda

// The router's top-k by a whole block, with a thread for each expert. For one row, that is several
// times as quick as a warp (choose_experts.cuh), and gives the same order.
#pragma once

#include "kernels/cuda/moe/choose_experts.cuh"

namespace yoke::cuda {

class BlockTopK {
 public:
  static constexpr int kThreads = kMaxExperts;  // The block may have more.

  // Every warp gets equally many experts. Reads nothing.
  YOKE_DEVICE explicit BlockTopK(int experts) {
    const int each = (experts + kWarps - 1) / kWarps;
    expert_ = Warp() * each + Lane();
    if (Lane() >= each || expert_ >= experts) expert_ = -1;
    if (threadIdx.x < kThreads) Room().finalists[threadIdx.x] = 0;
    if (threadIdx.x == 0) Room().found = 0;
  }

  // The thread's expert, or -1.
  YOKE_DEVICE int expert() const { return expert_; }

  // How many experts beat the thread's, or at least `count`. Has two barriers.
  YOKE_DEVICE int Rank(float logit, int count) const {
    SharedKeys& room = Room();
    const uint32_t key = expert_ >= 0 ? KeyOf(logit, expert_) : 0;
    if (const uint32_t best = MaxLanes(key); Lane() == 0) room.best_of_warp[Warp()] = best;
    __syncthreads();
    // Few experts are beaten by fewer than `count` of the warps' best.
    const bool is_finalist = expert_ >= 0 && CountAbove(key, room.best_of_warp) < count;
    if (is_finalist) room.finalists[atomicAdd(&room.found, 1)] = key;
    __syncthreads();
    if (!is_finalist) return count;
    int rank = 0;
#pragma unroll 1
    for (int i = 0; i == 0 || i < room.found; i += kWarps)
      rank += CountAbove(key, room.finalists + i);
    return rank;
  }

 private:
  static constexpr int kWarps = kThreads / kWarp;

  struct __align__(16) SharedKeys {
    uint32_t best_of_warp[kWarp];
    uint32_t finalists[kThreads];
    int found;
  };

  static YOKE_DEVICE SharedKeys& Room() {
    __shared__ SharedKeys room;
    return room;
  }

  // Among kWarps keys.
  static YOKE_DEVICE int CountAbove(uint32_t key, const uint32_t* keys) {
    int count = 0;
#pragma unroll
    for (int i = 0; i < kWarps / 4; ++i) {
      const uint4 four = reinterpret_cast<const uint4*>(keys)[i];
      count += (four.x > key) + (four.y > key) + ((four.z > key) + (four.w > key));
    }
    return count;
  }

  int expert_;
};

}  // namespace yoke::cuda

// Hopper's mbarrier: a barrier in shared memory, whose phase can also wait for asynchronous copies.
#pragma once

#include "kernels/cuda/primitives.cuh"

#if __CUDA_ARCH__ >= 900
namespace yoke::cuda {

YOKE_DEVICE void InitBarrier(uint64_t& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(&barrier)),
               "r"(arrivals)
               : "memory");
}

YOKE_DEVICE void Arrive(uint64_t& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(SharedAddress(&barrier))
               : "memory");
}

// Waits for the end of the phase with that parity. One before the first counts as ended. The whole
// warp calls this and leaves it together, since lanes that parted here would go on in turns.
YOKE_DEVICE void AwaitBarrier(uint64_t& barrier, int parity) {
  constexpr int kMostTries = 1 << 26;
#pragma unroll 1
  for (int tries = 0; tries < kMostTries; ++tries) {
    int done;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.s32 %0, 1, 0, "
        "p; }"
        : "=r"(done)
        : "r"(SharedAddress(&barrier)), "r"(parity)
        : "memory");
    if (__all_sync(kAllLanes, done)) return;
  }
  __trap();
}

// Lets wgmma and bulk copies see what this thread wrote to shared memory, once a barrier has
// followed.
YOKE_DEVICE void FenceAsyncProxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace yoke::cuda
#endif

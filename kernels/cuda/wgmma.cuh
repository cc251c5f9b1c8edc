// Hopper's wgmma: an asynchronous m64nNk16 MMA of float16 values, by a warpgroup of four warps.
// Each warp has 16 rows of A and of C, laid out as in tensor_cores.cuh, with a fragment for each
// eight of C's N columns.
#pragma once

#include "kernels/cuda/mbarrier.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define YOKE_WGMMA

namespace yoke::cuda {

// A matrix descriptor with the 128-byte swizzle: rows of 128 bytes from a multiple of 1024 on, in
// which 16-byte piece p of row r lies at piece p ^ r % 8. An offset within the first row selects
// the inner 16 columns.
class SharedOperand {
 public:
  YOKE_DEVICE explicit SharedOperand(const void* first)
      : low_(SharedAddress(first) / 16 | kEightRows << 16) {}

  YOKE_DEVICE uint64_t After(int pieces) const {
    constexpr uint64_t kSwizzle = uint64_t{1} << 62;
    return kSwizzle | uint64_t{kEightRows} << 32 | (low_ + pieces);
  }

 private:
  static constexpr uint32_t kEightRows = 64;  // In pieces.
  uint32_t low_;
};

// The operands of C, for each 32 of its columns.
#define YOKE_C_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define YOKE_C_64 \
  YOKE_C_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define YOKE_C_96 \
  YOKE_C_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define YOKE_C_128 \
  YOKE_C_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define YOKE_EIGHT(i) "+f"(c(i)[0]), "+f"(c(i)[1]), "+f"(c(i)[2]), "+f"(c(i)[3])
#define YOKE_C_FROM(i) YOKE_EIGHT(i), YOKE_EIGHT(i + 1), YOKE_EIGHT(i + 2), YOKE_EIGHT(i + 3)
#define YOKE_WGMMA_OF(n, rest, ...)                                                               \
  if constexpr (kColumns == n) {                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" YOKE_C_##n "}, " rest \
                 : __VA_ARGS__                                                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kRowsAreInner}));  \
  }

// Starts C += A B, where c(i) is the i-th operand of C. The rows of `b` are B's columns, or its
// rows if kRowsAreInner.
template <int kColumns, bool kRowsAreInner = false, typename C>
YOKE_DEVICE void Wgmma(C c, const uint32_t (&a)[4], uint64_t b) {
  static_assert(kColumns % 32 == 0 && kColumns <= 128);
  YOKE_WGMMA_OF(32, "{%16, %17, %18, %19}, %20, 1, 1, 1, %21;", YOKE_C_FROM(0))
  YOKE_WGMMA_OF(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37;", YOKE_C_FROM(0), YOKE_C_FROM(4))
  YOKE_WGMMA_OF(96, "{%48, %49, %50, %51}, %52, 1, 1, 1, %53;", YOKE_C_FROM(0), YOKE_C_FROM(4),
                YOKE_C_FROM(8))
  YOKE_WGMMA_OF(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69;", YOKE_C_FROM(0), YOKE_C_FROM(4),
                YOKE_C_FROM(8), YOKE_C_FROM(12))
}

// Likewise for 64 columns with A in shared memory, and starting from zero unless `add`.
template <typename C>
YOKE_DEVICE void Wgmma(C c, uint64_t a, uint64_t b, bool add) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %34, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" YOKE_C_64
      "}, %32, %33, p, 1, 1, 0, 0; }"
      : YOKE_C_FROM(0), YOKE_C_FROM(4)
      : "l"(a), "l"(b), "r"(int{add}));
}

#undef YOKE_WGMMA_OF
#undef YOKE_C_FROM
#undef YOKE_EIGHT
#undef YOKE_C_128
#undef YOKE_C_96
#undef YOKE_C_64
#undef YOKE_C_32

// Wgmma calls come in batches between these two.
YOKE_DEVICE void WgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
YOKE_DEVICE void WgmmaCommit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last kLeft batches. The compiler does not know that a wgmma outlasts its
// instruction, so its operands need a Pin before it, and its results one after this.
template <int kLeft>
YOKE_DEVICE void WgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeft) : "memory");
}

}  // namespace yoke::cuda
#endif

// Brings some rows of a matrix into shared memory, with all of their bytes in flight at once.
#pragma once

#include "kernels/cuda/gemm/gemv_shape.h"
#include "kernels/cuda/gemm/planes.cuh"

// For sm_120, a bulk copy into `shared::cluster` compiles to a call into the driver, whose first
// launch takes gigabytes of VRAM. Toolkits before 12.8 have only that form, but no such target.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define YOKE_BULK_COPY "cp.async.bulk.shared::cta"
#else
#define YOKE_BULK_COPY "cp.async.bulk.shared::cluster"
#endif

namespace yoke::cuda {

// A matrix, or the offset of one in each expert's slot.
struct GemvWeights {
  int64_t address;
  int rows;
  int block_rows;
  WeightType type;
  PlaneWidths widths;
  float scale = 1;  // Matrix::scale.
};

// On Hopper, bulk copies (TMA) fetch the three planes of plane_widths.h: the side bytes, the heads,
// and then the words in chunks of rows, each with an mbarrier of its own, so that the first rows
// are multiplied while the last are on their way. On older cards the threads of a branch copy, and
// the block waits once.
class StagedRows {
 public:
  // `thread` counts within `branch`. The block must pass a barrier before the first Request.
  YOKE_DEVICE StagedRows(const GemvShape& shape, const GemvWeights& weights, int first_row,
                         int branch, int thread)
      : shape_(shape), thread_(thread), rows_(min(weights.block_rows, weights.rows - first_row)) {
    const PlaneWidths widths = weights.widths;
    const Planes begin = Planes::Of(reinterpret_cast<const void*>(weights.address), widths,
                                    int64_t{weights.rows} * shape.groups)
                             .Skip(widths, int64_t{first_row} * shape.groups);
    const int groups = rows_ * shape.groups;
    words_ = Cover(begin.words, groups * widths.word_bytes, shape.weights + branch * shape.branch_bytes);
    sides_ = Cover(begin.sides, groups * widths.side_bytes, words_.end());
    heads_ = Cover(begin.heads, (groups >> widths.block_shift) * widths.head_bytes, sides_.end());
#if __CUDA_ARCH__ >= 900
    const int chunk_bytes = (kTeamRows << shape.chunk_shift) * shape.groups * widths.word_bytes;
    const int skipped = (thread - 2) * chunk_bytes;
    const int rest = words_.bytes - skipped;
    const Range chunk = {words_.source + skipped, words_.target + skipped,
                         thread == kMostChunks + 1 ? rest : min(rest, chunk_bytes)};
    mine_ = thread == 0 ? sides_ : thread == 1 ? heads_ : chunk;
    if (thread >= kMostChunks + 2) mine_.bytes = 0;
    if (threadIdx.x < kMostChunks) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(Barrier(threadIdx.x)) : "memory");
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
#endif
  }

  YOKE_DEVICE int rows() const { return rows_; }
  YOKE_DEVICE Planes planes() const { return {words_.first(), sides_.first(), heads_.first()}; }

  // Starts the copies. `slot` is null for a matrix that lies in none.
  YOKE_DEVICE void Request(const std::byte* slot) {
    reads_.Add(thread_, shape_.branch_threads, {words_.In(slot), sides_.In(slot), heads_.In(slot)});
#if __CUDA_ARCH__ >= 900
    if (mine_.bytes <= 0) return;
    // Weights are read once, and must not push code, activations and keys out of the L2 cache.
    asm volatile(
        "{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;\n"
        "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;\n" YOKE_BULK_COPY
        ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], once; }" ::"r"(SharedAddress(Shared(mine_.target))),
        "l"(slot + mine_.source), "r"(mine_.bytes), "r"(Barrier(max(thread_ - 2, 0)))
        : "memory");
#else
    const auto copy = [&](const Range& range) {
#pragma unroll 4
      for (int i = thread_ * 16; i < range.bytes; i += shape_.branch_threads * 16) {
        CopyAsyncOnce(Shared(range.target + i), slot + range.source + i);
      }
    };
    copy(words_), copy(sides_), copy(heads_);
#endif
  }

  // A barrier for the whole block, after which AwaitQuad may be called.
  YOKE_DEVICE void EndRequests() const {
    reads_.Await();
#if __CUDA_ARCH__ >= 900
    __syncthreads();
    if (threadIdx.x < kMostChunks) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(Barrier(threadIdx.x))
                   : "memory");
    }
    AwaitQuad(0);
#else
    AwaitCopies();
#endif
  }

  // Waits for rows kTeamRows * quad and the three after it.
  YOKE_DEVICE void AwaitQuad([[maybe_unused]] int quad) const {
#if __CUDA_ARCH__ >= 900
    constexpr int kMostTries = 1 << 26;
#pragma unroll 1
    for (int tries = 0; tries < kMostTries; ++tries) {
      int done;
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; "
          "selp.s32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(Barrier(quad >> shape_.chunk_shift))
          : "memory");
      if (done != 0) return;
    }
    __trap();
#endif
  }

 private:
  // Whole 16-byte pieces. The wanted bytes begin `skew` bytes into them.
  struct Range {
    int64_t source;
    int target;
    int bytes;
    int skew;

    YOKE_DEVICE int end() const { return target + bytes; }
    YOKE_DEVICE const uint8_t* first() const { return Shared(target + skew); }
    YOKE_DEVICE ByteRange In(const std::byte* slot) const { return {slot + source, bytes}; }
  };

  static YOKE_DEVICE Range Cover(const uint8_t* first, int bytes, int target) {
    const auto source = reinterpret_cast<int64_t>(first);
    const int skew = static_cast<int>(source & 15);
    return {source - skew, target, bytes == 0 ? 0 : (skew + bytes + 15) & ~15, skew};
  }

  static YOKE_DEVICE uint32_t Barrier(int chunk) {
    __shared__ uint64_t barriers[kMostChunks];
    return SharedAddress(barriers + chunk);
  }

  const GemvShape& shape_;
  const int thread_;
  const int rows_;
  Range words_, sides_, heads_;
  Range mine_;  // What this thread requests as a bulk copy.
  PacedReads reads_;
};

}  // namespace yoke::cuda

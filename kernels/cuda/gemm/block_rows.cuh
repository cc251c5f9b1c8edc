// A GEMV block's rows of a matrix: staged in shared memory if they are few, and else streamed from
// VRAM into registers.
#pragma once

#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/gemv_shape.h"
#include "kernels/cuda/gemm/planes.cuh"
#include "kernels/cuda/mbarrier.cuh"

// For sm_120, a bulk copy into `shared::cluster` compiles to a call into the driver, whose first
// launch takes gigabytes of VRAM. Toolkits before 12.8 have only that form, but no such target.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define YOKE_BULK_COPY "cp.async.bulk.shared::cta"
#else
#define YOKE_BULK_COPY "cp.async.bulk.shared::cluster"
#endif

namespace yoke::cuda {

// A matrix, or the offset of one in each expert's slot. The host does the arithmetic on it, since
// every warp would repeat that.
struct GemvWeights {
  // Words, sides and heads: see plane_widths.h.
  struct Plane {
    int64_t address;
    int row_bytes;
    int target;  // Its place among a branch's staged bytes.
  } planes[3];
  int rows;
  int block_rows;
  int early_rows;  // Of a block's, that it requests before it has its input.
  WeightType type;
  float scale;  // Matrix::scale.

  // `index` is the matrix's in `shape`.
  static GemvWeights Of(const Matrix& matrix, const GemvShape& shape, size_t index = 0) {
    GemvWeights weights = {
        {},          matrix.rows, shape.block_rows[index], shape.early_rows[index],
        matrix.type, matrix.scale};
    const PlaneWidths widths = PlaneWidthsOf(matrix.type);
    const int row_bytes[] = {shape.groups * widths.word_bytes, shape.groups * widths.side_bytes,
                             (shape.groups >> widths.block_shift) * widths.head_bytes};
    Plane next = {reinterpret_cast<int64_t>(matrix.data)};
    for (int i = 0; i < 3; ++i) {
      weights.planes[i] = {next.address, row_bytes[i], next.target};
      next.address += int64_t{matrix.rows} * row_bytes[i];
      next.target += RoundUp(weights.block_rows * row_bytes[i], 16) + 16;
    }
    return weights;
  }
};

// What a thread reads in place of an absent expert.
static __device__ __align__(16) uint8_t no_weights[sizeof(formats::Tile)];

// On Hopper, bulk copies (TMA) stage the side bytes, the heads, and then the words in chunks of
// rows, each with an mbarrier of its own, so that the first rows are multiplied while the last are
// on their way. On older cards the threads of a branch copy, and the block waits once.
//
// Streamed rows need no barrier, so some warps multiply while others wait for their loads.
template <bool kStaged>
class BlockRows {
 public:
  // `thread` counts within `branch`. The block must pass a barrier before Request.
  YOKE_DEVICE BlockRows(const GemvShape& shape, const GemvWeights& weights, int block, int branch,
                        int thread)
      : shape_(shape),
        weights_(weights),
        thread_(thread),
        target_(shape.weights + branch * shape.branch_bytes),
        first_(block * weights.block_rows),
        count_(min(weights.block_rows, weights.rows - first_)) {
#if __CUDA_ARCH__ >= 900
    if (kStaged && threadIdx.x < kMostChunks) {
      InitBarrier(Barrier(threadIdx.x), 1);
      FenceAsyncProxy();
    }
#endif
  }

  // Whether the thread belongs to a branch that has weights.
  YOKE_DEVICE bool is_present() const { return thread_ < shape_.branch_threads; }
  YOKE_DEVICE int first() const { return first_; }
  YOKE_DEVICE int count() const { return count_; }

  // The last group that may be read. Threads without weights have only one.
  YOKE_DEVICE uint32_t last_group() const { return is_present() ? count_ * shape_.groups - 1 : 0; }

  YOKE_DEVICE Planes planes() const {
    const auto start = [&](int plane) {
      const Range range = RangeOf(plane, count_);
      if constexpr (kStaged) return static_cast<const uint8_t*>(Shared(range.target + range.skew));
      const uint8_t* first = is_present() ? range.source + range.skew : no_weights;
      __builtin_assume(__isGlobal(first));
      return first;
    };
    return {start(kWords), start(kSides), start(kHeads)};
  }

  // `offset_bytes`, a multiple of 16, is the address of a slot if the matrix lies in one.
  YOKE_DEVICE void Request(int64_t offset_bytes, bool present) {
    offset_bytes_ = offset_bytes;
    if (!present) thread_ = kMostGemvThreads;
    if (!is_present()) return;
    kStaged ? Copy() : Prefetch();
    const auto whole = [&](int plane) {
      const Range range = RangeOf(plane, count_);
      return ByteRange{range.source, range.bytes};
    };
    reads_.Add(thread_, shape_.branch_threads, {whole(kWords), whole(kSides), whole(kHeads)});
  }

  // A barrier for the whole block, after which AwaitQuad may be called.
  YOKE_DEVICE void Begin() const {
    if constexpr (!kStaged) return __syncthreads();
    reads_.Await();
#if __CUDA_ARCH__ >= 900
    __syncthreads();
    if (threadIdx.x < kMostChunks) Arrive(Barrier(threadIdx.x));
    AwaitQuad(0);
#else
    AwaitCopies();
#endif
  }

  // The whole warp waits, each lane for rows kTeamRows * quad and the three after it.
  YOKE_DEVICE void AwaitQuad([[maybe_unused]] int quad) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (kStaged) AwaitBarrier(Barrier(quad >> shape_.chunk_shift), 0);
#endif
  }

  // A barrier for the whole block, once it has read the rows.
  YOKE_DEVICE void End() const {
    reads_.Await();
    __syncthreads();
  }

 private:
  static constexpr int kWords = 0, kSides = 1, kHeads = 2;

  // Whole 16-byte pieces. The wanted bytes begin `skew` bytes into them.
  struct Range {
    const uint8_t* source;
    int target;
    int bytes;
    int skew;
  };

  // Of the first `rows`.
  YOKE_DEVICE Range RangeOf(int index, int rows) const {
    const GemvWeights::Plane& plane = weights_.planes[index];
    const int64_t first = plane.address + int64_t{first_} * plane.row_bytes;
    const int skew = static_cast<int>(first) & 15;
    return {reinterpret_cast<const uint8_t*>(offset_bytes_ + first - skew), target_ + plane.target,
            plane.row_bytes == 0 ? 0 : (skew + rows * plane.row_bytes + 15) & ~15, skew};
  }

#if __CUDA_ARCH__ >= 900
  static YOKE_DEVICE uint64_t& Barrier(int chunk) {
    __shared__ uint64_t barriers[kMostChunks];
    return barriers[chunk];
  }

  YOKE_DEVICE void Copy() const {
    if (thread_ >= kMostChunks + 2) return;
    const int chunk = max(thread_ - 2, 0);
    const Range range = RangeOf(thread_ < 2 ? kSides + thread_ : kWords, count_);
    const int chunk_bytes = (kTeamRows << shape_.chunk_shift) * weights_.planes[kWords].row_bytes;
    const int skipped = chunk * chunk_bytes;
    const int rest = range.bytes - skipped;
    const int bytes = thread_ < 2 || chunk == kMostChunks - 1 ? rest : min(rest, chunk_bytes);
    if (bytes <= 0) return;
    // Weights are read once, and must not push code, activations and keys out of the L2 cache.
    asm volatile(
        "{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;\n"
        "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;\n" YOKE_BULK_COPY
        ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], once; }" ::"r"(SharedAddress(Shared(range.target + skipped))),
        "l"(range.source + skipped), "r"(bytes), "r"(SharedAddress(&Barrier(chunk)))
        : "memory");
  }

  YOKE_DEVICE void Prefetch() const {
    if (thread_ > kHeads) return;
    const Range range = RangeOf(kHeads - thread_, min(count_, weights_.early_rows));
    if (range.bytes == 0) return;
    asm volatile(
        "{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;\n"
        "cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, once; }" ::"l"(range.source),
        "r"(range.bytes));
  }
#else
  YOKE_DEVICE void Copy() const {
#pragma unroll 1
    for (int plane = kHeads; plane >= kWords; --plane) {
      const Range range = RangeOf(plane, count_);
#pragma unroll 4
      for (int i = thread_ * 16; i < range.bytes; i += shape_.branch_threads * 16) {
        CopyAsyncOnce(Shared(range.target + i), range.source + i);
      }
    }
  }

  YOKE_DEVICE void Prefetch() const {
#pragma unroll 1
    for (int plane = kHeads; plane >= kWords; --plane) {
      const Range range = RangeOf(plane, min(count_, weights_.early_rows));
#pragma unroll 1
      for (int i = thread_ * kLineBytes; i < range.bytes; i += shape_.branch_threads * kLineBytes) {
        PrefetchToL2(range.source + i);
      }
    }
  }
#endif

  const GemvShape& shape_;
  const GemvWeights& weights_;
  int thread_;
  const int target_;  // Of the branch.
  const int first_;
  const int count_;
  int64_t offset_bytes_ = 0;
  PacedReads reads_;
};

}  // namespace yoke::cuda

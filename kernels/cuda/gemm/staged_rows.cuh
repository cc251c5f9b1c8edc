// Brings a block's rows of a matrix into shared memory, a tile at a time.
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
    int target;  // Its place among a branch's bytes of a stage.
  } planes[3];
  int rows;
  int block_rows;
  int tile_rows;
  WeightType type;
  float scale;  // Matrix::scale.

  // `index` is the matrix's in `shape`.
  static GemvWeights Of(const Matrix& matrix, const GemvShape& shape, size_t index = 0) {
    GemvWeights weights = {
        {},          matrix.rows, shape.block_rows[index], shape.tile_rows[index],
        matrix.type, matrix.scale};
    const PlaneWidths widths = PlaneWidthsOf(matrix.type);
    const int row_bytes[] = {shape.groups * widths.word_bytes, shape.groups * widths.side_bytes,
                             (shape.groups >> widths.block_shift) * widths.head_bytes};
    Plane next = {reinterpret_cast<int64_t>(matrix.data)};
    for (int i = 0; i < 3; ++i) {
      weights.planes[i] = {next.address, row_bytes[i], next.target};
      next.address += int64_t{matrix.rows} * row_bytes[i];
      next.target += RoundUp(weights.tile_rows * row_bytes[i], 16) + 16;
    }
    return weights;
  }
};

// While a tile is multiplied, the next is on its way: into the other stage, or if there is only
// one, into the L2 cache.
//
// On Hopper, bulk copies (TMA) fetch the side bytes, the heads, and then the words in chunks of
// rows, each with an mbarrier of its own, so that the first rows are multiplied while the last are
// on their way. On older cards the threads of a branch copy, and the block waits once for each
// tile.
template <bool kLoops>
class StagedRows {
 public:
  // `thread` counts within `branch`. The block must pass a barrier before Start.
  YOKE_DEVICE StagedRows(const GemvShape& shape, const GemvWeights& weights, int block, int branch,
                         int thread)
      : shape_(shape),
        weights_(weights),
        thread_(thread),
        target_(shape.weights + branch * shape.branch_bytes),
        first_row_(block * weights.block_rows),
        rows_left_(min(weights.block_rows, weights.rows - first_row_)) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < kMostGemvStages * kMostChunks) {
      InitBarrier(Barrier(0, threadIdx.x), 1);
      FenceAsyncProxy();
    }
#endif
  }

  // Whether the thread belongs to a branch that has weights.
  YOKE_DEVICE bool is_present() const { return thread_ < shape_.branch_threads; }

  // These are of the present tile.
  YOKE_DEVICE bool is_first() const { return step_ == 0; }
  YOKE_DEVICE int first_row() const { return first_row_; }
  YOKE_DEVICE int rows() const { return RowsOf(0); }
  YOKE_DEVICE Planes planes() const {
    const auto start = [&](int plane) {
      const Range range = RangeOf(plane, 0);
      return Shared(range.target + range.skew);
    };
    return {start(kWords), start(kSides), start(kHeads)};
  }

  // Whether the present tile is the first after which no more is requested from VRAM.
  YOKE_DEVICE bool ends_requests() const {
    return !kLoops || (RowsOf(2) <= 0 && (RowsOf(1) > 0 || is_first()));
  }

  // Requests the first tiles. `offset_bytes`, a multiple of 16, is the address of a slot if the
  // matrix lies in one.
  YOKE_DEVICE void Start(int64_t offset_bytes, bool present) {
    offset_bytes_ = offset_bytes;
    if (!present) thread_ = kGemvThreads;
    RequestFrom(0);
  }

  // Follows a barrier, once the present tile has been multiplied. Returns false after the last.
  YOKE_DEVICE bool Advance() {
    first_row_ += weights_.tile_rows;
    rows_left_ -= weights_.tile_rows;
    if (!kLoops || rows_left_ <= 0) return false;
    ++step_;
    RequestFrom(stages() - 1);
    return true;
  }

  // A barrier for the whole block, after which AwaitQuad may be called.
  YOKE_DEVICE void Await() const {
    (stages() > 1 ? earlier_reads_ : reads_).Await();
#if __CUDA_ARCH__ >= 900
    __syncthreads();
    if (threadIdx.x < kMostChunks) Arrive(Barrier(StageOf(0), threadIdx.x));
    AwaitQuad(0);
#else
    stages() > 1 ? AwaitCopyGroups<1>() : AwaitCopyGroups<0>();
    __syncthreads();
#endif
  }

  // The whole warp waits, each lane for rows kTeamRows * quad and the three after it.
  YOKE_DEVICE void AwaitQuad([[maybe_unused]] int quad) const {
#if __CUDA_ARCH__ >= 900
    AwaitBarrier(Barrier(StageOf(0), quad >> shape_.chunk_shift), step_ >> (stages() - 1) & 1);
#endif
  }

 private:
  static constexpr int kWords = 0, kSides = 1, kHeads = 2;

  // Whole 16-byte pieces. The wanted bytes begin `skew` bytes into them.
  struct Range {
    const std::byte* source;
    int target;
    int bytes;
    int skew;
  };

  YOKE_DEVICE int stages() const { return kLoops ? shape_.stages : 1; }

  // These are of the tile so many `ahead` of the present one.
  YOKE_DEVICE int StageOf(int ahead) const { return (step_ + ahead) & (stages() - 1); }

  YOKE_DEVICE int RowsOf(int ahead) const {
    return kLoops ? min(weights_.tile_rows, rows_left_ - ahead * weights_.tile_rows) : rows_left_;
  }

  YOKE_DEVICE Range RangeOf(int index, int ahead) const {
    const GemvWeights::Plane& plane = weights_.planes[index];
    const int64_t first =
        plane.address + int64_t{first_row_ + ahead * weights_.tile_rows} * plane.row_bytes;
    const int skew = static_cast<int>(first) & 15;
    return {reinterpret_cast<const std::byte*>(offset_bytes_ + first - skew),
            target_ + StageOf(ahead) * shape_.stage_bytes + plane.target,
            plane.row_bytes == 0 ? 0 : (skew + RowsOf(ahead) * plane.row_bytes + 15) & ~15, skew};
  }

  YOKE_DEVICE void RequestFrom(int ahead) {
#pragma unroll 1
    for (; ahead < (kLoops ? 2 : 1); ++ahead) {
      const bool has_stage = ahead < stages();
      if (has_stage) earlier_reads_ = reads_;
      if (is_present() && RowsOf(ahead) > 0) {
        Request(ahead, has_stage);
        const auto whole = [&](int plane) {
          const Range range = RangeOf(plane, ahead);
          return ByteRange{range.source, range.bytes};
        };
        const auto ranges = {whole(kWords), whole(kSides), whole(kHeads)};
        has_stage ? reads_.Add(thread_, shape_.branch_threads, ranges)
                  : PacedReads::Prefetch(thread_, shape_.branch_threads, ranges);
      }
#if __CUDA_ARCH__ < 900
      CommitCopyGroup();
#endif
    }
  }

#if __CUDA_ARCH__ >= 900
  YOKE_DEVICE void Request(int ahead, bool has_stage) const {
    if (thread_ >= kMostChunks + 2) return;
    const int chunk = max(thread_ - 2, 0);
    const Range range = RangeOf(thread_ < 2 ? kSides + thread_ : kWords, ahead);
    const int chunk_bytes = (kTeamRows << shape_.chunk_shift) * weights_.planes[kWords].row_bytes;
    const int skipped = chunk * chunk_bytes;
    const int rest = range.bytes - skipped;
    const int bytes = thread_ < 2 || chunk == kMostChunks - 1 ? rest : min(rest, chunk_bytes);
    if (bytes <= 0) return;
    if (!has_stage) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(range.source + skipped),
                   "r"(bytes));
      return;
    }
    // Weights are read once, and must not push code, activations and keys out of the L2 cache.
    asm volatile(
        "{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;\n"
        "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;\n" YOKE_BULK_COPY
        ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], once; }" ::"r"(SharedAddress(Shared(range.target + skipped))),
        "l"(range.source + skipped), "r"(bytes), "r"(SharedAddress(&Barrier(StageOf(ahead), chunk)))
        : "memory");
  }
#else
  YOKE_DEVICE void Request(int ahead, bool has_stage) const {
    constexpr int kLineBytes = 128;
#pragma unroll 1
    for (int plane = kHeads; plane >= kWords; --plane) {
      const Range range = RangeOf(plane, ahead);
      if (has_stage) {
#pragma unroll 4
        for (int i = thread_ * 16; i < range.bytes; i += shape_.branch_threads * 16) {
          CopyAsyncOnce(Shared(range.target + i), range.source + i);
        }
      } else {
#pragma unroll 1
        for (int i = thread_ * kLineBytes; i < range.bytes;
             i += shape_.branch_threads * kLineBytes) {
          PrefetchToL2(range.source + i);
        }
      }
    }
  }
#endif

  static YOKE_DEVICE uint64_t& Barrier(int stage, int chunk) {
    __shared__ uint64_t barriers[kMostGemvStages * kMostChunks];
    return barriers[stage * kMostChunks + chunk];
  }

  const GemvShape& shape_;
  const GemvWeights& weights_;
  int thread_;
  const int target_;  // Of the branch, in the first stage.
  int first_row_;
  int rows_left_;
  int step_ = 0;  // Tiles before the present one.
  int64_t offset_bytes_ = 0;
  PacedReads earlier_reads_, reads_;
};

}  // namespace yoke::cuda

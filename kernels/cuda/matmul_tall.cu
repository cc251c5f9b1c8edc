// The product for many rows, which keeps the tensor cores busy: a block's warps share 128 input
// rows through shared memory, and each weight is unpacked once for all of them.
#include "common/arithmetic.h"
#include "kernels/cuda/matmul_block.cuh"

namespace yoke::cuda {
namespace {

constexpr int kMostWarps = 8;
constexpr int kEights = kTallTileRows / 8;
constexpr int kRowPieces = kSlabColumns / 8;  // Of 16 bytes.
constexpr int kStagePieces = kTallTileRows * kRowPieces;
constexpr int kSharedBytes = 2 * kStagePieces * sizeof(uint4);
// Short tiles skip their empty rows, this many at a time.
constexpr int kChunkRows = 32;
// Results leave in two rounds, as the stages have room for half of them.
constexpr int kRoundRows = kTallTileRows / 2;

// The pieces that the four lanes of a row read together are neighbours, and odd rows use the other
// banks. So position p of a row holds piece (p % 4) * 4 + p / 4, with bit 2 of p flipped if odd.
YOKE_DEVICE int PieceIndex(int row, int position) {
  return row * kRowPieces + (position ^ row % 2 * 4);
}

// Copies a tile's input rows into shared memory, a slab at a time. Lane i of a warp knows where the
// warp's i-th row starts.
class TileInput {
 public:
  YOKE_DEVICE TileInput(const MatMulProblem& problem, const TileWork& work)
      : problem_(problem), warps_(blockDim.x / kWarp) {
    rows_ = (work.rows + kChunkRows - 1) / kChunkRows * kChunkRows;
    source_row_ = work.OutputRow(min(RowOf(Lane()), work.rows - 1)) / problem.pairs_per_input_row;
  }

  YOKE_DEVICE void Request(int slab) const {
    const int columns = problem_.matrix.columns;
    const int position = Lane() % kRowPieces;
    const int column = slab * kSlabColumns + (position % 4 * 4 + position / 4) * 8;
    const half* source = static_cast<const half*>(problem_.input) + (column < columns ? column : 0);
    uint4* stage = Shared<uint4>() + slab % 2 * kStagePieces;
#pragma unroll 2
    for (int i = Lane() / kRowPieces; RowOf(i) < rows_; i += 2) {
      const int64_t row = __shfl_sync(kAllLanes, source_row_, i);
      CopyAsync(stage + PieceIndex(RowOf(i), position), source + row * columns, column < columns);
    }
  }

 private:
  YOKE_DEVICE int RowOf(int i) const { return (i / 2 * warps_ + Warp()) * 2 + i % 2; }

  const MatMulProblem& problem_;
  const int warps_;
  int rows_;
  int source_row_;
};

// Not inlined, so that it is compiled once and not for every format.
__device__ __noinline__ void WriteRound(MatMulOutput output, TileWork work, int first_row,
                                        int first_column, int width) {
  constexpr int kBatch = 4;
  const float4* staged = Shared<float4>() + Warp() * kRoundRows * 8;
  const int quad = Lane() % 8;
  const OutputQuad out(output, first_column + 4 * quad, width);
  const int low_rows = work.OutputRow(first_row + Lane());
  const int high_rows = work.OutputRow(first_row + kWarp + Lane());
#pragma unroll 1
  for (int first = 0; first < min(kRoundRows, work.rows - first_row); first += 4 * kBatch) {
    int rows[kBatch];
    float4 old[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      rows[i] = __shfl_sync(kAllLanes, first < kWarp ? low_rows : high_rows, first + 4 * i + Lane() / 8);
      old[i] = out.Read(rows[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      out.Write(rows[i], old[i], staged[ResultIndex(first + 4 * i + Lane() / 8, quad)]);
    }
  }
}

template <typename Format>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    TallProduct(const __grid_constant__ MatMulProblem problem) {
  if (!problem.shares_input) AwaitPrevious();
  AllowNext();
  const TileWork work(problem, kTallTileRows);
  if (work.matrix == nullptr) {
    if (blockIdx.y == 0) AwaitPrevious();
    return;
  }
  const int first_column = (blockIdx.x * blockDim.x / kWarp + Warp()) * kWarpRows;
  const int slabs = (problem.matrix.columns + kSlabColumns - 1) / kSlabColumns;
  SlabWeights<Format> weights(work.matrix, problem.matrix, first_column);
  weights.Request(0);
  const TileInput input(problem, work);
  input.Request(0);

  Results results[kEights] = {};
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab) {
    const uint4* stage = Shared<uint4>() + slab % 2 * kStagePieces;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      HalfSlab a;
      weights.Unpack(half, a);
      if (half == 0) AwaitCopies();
      if (slab + 1 < slabs) half == 0 ? input.Request(slab + 1) : weights.Request(slab + 1);
#pragma unroll
      for (int chunk = 0; chunk < kTallTileRows; chunk += kChunkRows) {
        if (chunk >= work.rows) break;
#pragma unroll
        for (int eighth = 0; eighth < 2; ++eighth) {
          const int position = (2 * half + eighth) * 4 + LaneColumn();
#pragma unroll
          for (int row = chunk; row < chunk + kChunkRows; row += 8) {
            const uint4 x = stage[row * kRowPieces + PieceIndex(LaneRow(), position)];
            MultiplyEight(a, eighth, x, results[row / 8]);
          }
        }
      }
    }
  }

  AwaitPrevious();
  __syncthreads();
#pragma unroll
  for (int first = 0; first < kTallTileRows; first += kRoundRows) {
    if (first >= work.rows) break;
#pragma unroll
    for (int row = 0; row < kRoundRows; row += 8) {
      StageResults(results[(first + row) / 8], row, Shared<float4>() + Warp() * kRoundRows * 8);
    }
    __syncwarp();
    WriteRound(problem.out, work, first, first_column, problem.matrix.rows);
    __syncwarp();
  }
}

}  // namespace

void TallMatMul(Queue& queue, const MatMulProblem& problem, int tiles) {
  // The registers hold eight warps. Two blocks of four hide each other's start and end, if their
  // shared memory fits.
  const int warps = Tune("TALL_WARPS", queue.traits().shared_bytes > 2 * kSharedBytes ? kMostWarps / 2 : kMostWarps);
  const Grid grid = {dim3(DivideUp(problem.matrix.rows, warps * kWarpRows), tiles), warps * kWarp,
                     kSharedBytes};
  WithFormat(problem.matrix.type,
             [&]<typename Format>(Format) { queue.Launch(TallProduct<Format>, grid, problem); });
}

}  // namespace yoke::cuda

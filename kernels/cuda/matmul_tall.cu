// The product for many rows, which keeps the tensor cores busy: a block's warps share 128 input
// rows through shared memory, and each weight is unpacked once for all of them.
#include "common/arithmetic.h"
#include "kernels/cuda/matmul_block.cuh"

namespace yoke::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kEights = kTallTileRows / 8;
constexpr int kRowPieces = kSlabColumns / 8;  // Of 16 bytes.
constexpr int kStagePieces = kTallTileRows * kRowPieces;
constexpr int kSharedBytes = 2 * kStagePieces * sizeof(uint4);
// Short tiles skip their empty rows, this many at a time.
constexpr int kChunkRows = 32;
// Results leave in two rounds, as the stages have room for half of them.
constexpr int kRoundRows = kTallTileRows / 2;

// Pieces trade places so that those which a quarter of a warp reads together, pieces i, i + 4, i + 8
// and i + 12 of two rows, lie in different banks.
YOKE_DEVICE int PieceIndex(int row, int piece) {
  return row * kRowPieces + (piece ^ piece / 8 ^ row % 2 * 2);
}

// Copies a tile's input rows into shared memory, a slab at a time. A thread has the same piece of
// every 16th row.
class TileInput {
 public:
  YOKE_DEVICE TileInput(const MatMulProblem& problem, const TileWork& work)
      : problem_(problem), rows_(work.rows) {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const int row = work.OutputRow(min(FirstRow() + i * kRowStep, work.rows - 1));
      first_pieces_[i] = InputRow(problem, row) * (problem.matrix.columns / 8);
    }
  }

  YOKE_DEVICE void Request(int slab) const {
    const int piece = slab * kRowPieces + threadIdx.x % kRowPieces;
    const bool inside = piece * 8 < problem_.matrix.columns;
    const uint4* source = static_cast<const uint4*>(problem_.input) + (inside ? piece : 0);
    uint4* target = Shared<uint4>() + slab % 2 * kStagePieces + PieceIndex(FirstRow(), threadIdx.x % kRowPieces);
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      if (i * kRowStep < rows_) CopyAsync(target + i * kThreads, source + first_pieces_[i], inside);
    }
  }

 private:
  static constexpr int kRowStep = kThreads / kRowPieces;
  static constexpr int kThreadRows = kTallTileRows / kRowStep;

  static YOKE_DEVICE int FirstRow() { return threadIdx.x / kRowPieces; }

  const MatMulProblem& problem_;
  const int rows_;
  uint32_t first_pieces_[kThreadRows];
};

// Adds half a slab's product for the first `rows` input rows, rounded up to whole chunks. Inputs are
// read one step ahead of their use.
YOKE_DEVICE void MultiplyHalf(const HalfSlab& a, const uint4* stage, int half, int rows,
                              Results (&results)[kEights]) {
  const auto read = [&](int eight, int eighth) {
    return stage[eight % kEights * 8 * kRowPieces + PieceIndex(LaneRow(), 4 * LaneColumn() + 2 * half + eighth)];
  };
  uint4 x[2] = {read(0, 0), read(1, 0)};
#pragma unroll
  for (int eight = 0; eight < kEights; eight += 2) {
    if (eight * 8 % kChunkRows == 0 && eight > 0 && eight * 8 >= rows) break;
#pragma unroll
    for (int eighth = 0; eighth < 2; ++eighth) {
      const uint4 now[2] = {x[0], x[1]};
      x[0] = read(eight + 2 * eighth, 1 - eighth);
      x[1] = read(eight + 2 * eighth + 1, 1 - eighth);
      MultiplyEight(a, eighth, now[0], results[eight]);
      MultiplyEight(a, eighth, now[1], results[eight + 1]);
    }
  }
}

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
__global__ void __launch_bounds__(kThreads, 1)
    TallProduct(const __grid_constant__ MatMulProblem problem) {
  if (!problem.shares_input) AwaitPrevious();
  AllowNext();
  const TileWork work(problem, kTallTileRows);
  if (work.matrix == nullptr) {
    if (blockIdx.y == 0) AwaitPrevious();
    return;
  }
  const int first_column = (blockIdx.x * kWarps + Warp()) * kWarpRows;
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
MultiplyHalf(a, stage, half, work.rows, results);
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
  const Grid grid = {dim3(DivideUp(problem.matrix.rows, kWarps * kWarpRows), tiles), kThreads, kSharedBytes};
  WithFormat(problem.matrix.type,
             [&]<typename Format>(Format) { queue.Launch(TallProduct<Format>, grid, problem); });
}

}  // namespace yoke::cuda

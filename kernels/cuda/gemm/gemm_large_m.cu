// The large-M GEMM, for prefill, which is bound by the tensor cores: a block's warps share 128
// input rows through shared memory, and each weight is dequantised once for all of them.
#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/large_m_mma.cuh"
#include "kernels/cuda/gemm/large_m_wgmma.cuh"

namespace yoke::cuda {
namespace {

// The epilogue takes two rounds, as the pipeline stages' shared memory holds half of the results.
constexpr int kRoundRows = kLargeMTileRows / 2;

// Not inlined, so that it is compiled once and not for every format.
__device__ __noinline__ void WriteRound(GemmOutput output, TileWork work, int first_row,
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
      rows[i] =
          __shfl_sync(kAllLanes, first < kWarp ? low_rows : high_rows, first + 4 * i + Lane() / 8);
      old[i] = out.Read(rows[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      out.Write(rows[i], old[i], staged[ResultIndex(first + 4 * i + Lane() / 8, quad)]);
    }
  }
}

template <typename Format>
__global__ void __launch_bounds__(kLargeMThreads, 1)
    LargeMGemm(const __grid_constant__ GemmProblem problem) {
  if (!problem.shares_input) AwaitPrevious();
  AllowNext();
  const TileWork work(problem, kLargeMTileRows);
  if (work.matrix == nullptr) {
    if (blockIdx.y == 0) AwaitPrevious();
    return;
  }
  const int first_column = (blockIdx.x * kLargeMWarps + Warp()) * kWarpRows;
  const int slabs = (problem.matrix.columns + kSlabColumns - 1) / kSlabColumns;
  SlabWeights<Format> weights(work.matrix, problem.matrix, first_column);
  weights.Request(0);
  weights.PaceRows(Lane(), kWarp);
  Results results[kLargeMEights] = {};
  MultiplyTile(problem, work, weights, slabs, results);

  AwaitPrevious();
  __syncthreads();
#pragma unroll
  for (int first = 0; first < kLargeMTileRows; first += kRoundRows) {
    if (first >= work.rows) break;
#pragma unroll
    for (int row = 0; row < kRoundRows; row += 8) {
      StageResults(results[(first + row) / 8], row, Shared<float4>() + Warp() * kRoundRows * 8);
    }
    __syncwarp();
    WriteRound(OutputOf(problem), work, first, first_column, problem.matrix.rows);
    __syncwarp();
  }
}

}  // namespace

void LaunchLargeMGemm(Launcher& launcher, const GemmProblem& problem, int tiles) {
  const int stages = launcher.traits().has_wgmma ? kWgmmaStages : kMmaStages;
  const Grid grid = {
      dim3(DivideUp(problem.matrix.rows, kLargeMWarps * kWarpRows), tiles, problem.batch),
      kLargeMThreads, stages * kStagePieces * int{sizeof(uint4)}};
  WithFormat(problem.matrix.type,
             [&]<typename Format>(Format) { launcher.Launch(LargeMGemm<Format>, grid, problem); });
}

}  // namespace yoke::cuda

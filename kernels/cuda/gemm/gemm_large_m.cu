// The large-M GEMM, for prefill: a block's warps share up to 128 input rows through shared memory,
// and each weight is dequantised once for all of them. One kernel serves all weight formats, so a
// launch can take several matrices. Each format has its own main loop.
#include <algorithm>

#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/large_m_mma.cuh"
#include "kernels/cuda/gemm/large_m_wgmma.cuh"

namespace yoke::cuda {
namespace {

__global__ void __launch_bounds__(kLargeMThreads, 1)
    LargeMGemm(const __grid_constant__ LargeMArgs args) {
  RunTiles(args);
}

constexpr int kTileQuads = kLargeMTileColumns / 4;
constexpr int kAddedRows = 2;  // By a block.

// Adds the splits of K in their order. The grid is (column blocks, rows).
__global__ void __launch_bounds__(kAddedRows* kTileQuads)
    AddSplits(const __grid_constant__ LargeMArgs args) {
  const int part = PartOf(args, blockIdx.x);
  const int width = args.parts[part].products;
  const int column = (blockIdx.x - args.parts[part].first_block) * kLargeMTileColumns +
                     threadIdx.x % kTileQuads * 4;
  const int row = blockIdx.y * kAddedRows + threadIdx.x / kTileQuads;
  const OutputQuad out(FinalOutput(args, part, 0), column, width);
  AwaitPrevious();
  AllowNext();
  if (column >= width || row >= args.problem.rows) return;
  const float4 old = out.Read(row);
  float4 sum = {};
#pragma unroll 8
  for (int split = 0; split < args.shape.splits; ++split) {
    const float* sums = SplitSums(args, part, split) + row * args.split_width;
    sum = sum + *reinterpret_cast<const float4*>(sums + column);
  }
  out.Write(row, old, sum);
}

LargeMArgs LayOutParts(const GemmProblem& problem, std::span<const Matrix> matrices) {
  LargeMArgs args = {.problem = problem, .slabs = DivideUp(problem.matrix.columns, kSlabColumns)};
  for (int outputs = 0; const Matrix& matrix : matrices) {
    const int products = matrix.rows * (problem.up_offset_bytes != 0 ? 2 : 1);
    args.parts[args.part_count++] = {
        matrix,           PlaneWidthsOf(matrix.type), products, args.column_blocks, outputs,
        args.split_width, IsFloat(matrix.type)};
    args.column_blocks += DivideUp(products, kLargeMTileColumns);
    args.split_width += RoundUp(products, 4);
    outputs += matrix.rows;
  }
  return args;
}

void LaunchTiles(Launcher& launcher, const LargeMArgs& args) {
  const DeviceTraits& traits = launcher.traits();
  const int batch = args.problem.batch;
  const int resident = std::clamp(traits.multiprocessors / batch, 1, args.tiles());
  launcher.Launch(LargeMGemm,
                  traits.has_wgmma
                      ? Grid{dim3(resident, 1, batch), kWgmmaThreads, sizeof(Pipeline)}
                      : Grid{dim3(args.tiles(), 1, batch), kMmaThreads, kMmaSharedBytes},
                  args);
}

}  // namespace

void LaunchLargeMGemm(Launcher& launcher, const GemmProblem& problem,
                      std::span<const Matrix> matrices) {
  LargeMArgs args = LayOutParts(problem, matrices);
  const int64_t split_floats = int64_t{problem.rows} * args.split_width;
  args.shape = ChooseLargeMShape(launcher.traits(),
                                 {problem.rows, args.column_blocks * problem.batch, args.slabs,
                                  static_cast<int>(std::ssize(problem.split_sums) / split_floats)});
  args.row_tiles = DivideUp(problem.rows, args.shape.tile_rows);
  LaunchTiles(launcher, args);
  if (args.shape.splits == 1) return;
  const dim3 blocks(args.column_blocks, DivideUp(problem.rows, kAddedRows));
  launcher.Launch(AddSplits, {blocks, kAddedRows * kTileQuads}, args);
}

void LaunchGroupedLargeMGemm(Launcher& launcher, const GemmProblem& problem, int row_tiles) {
  LargeMArgs args = LayOutParts(problem, {&problem.matrix, 1});
  args.shape = {problem.groups.tile_rows};
  args.row_tiles = row_tiles;
  LaunchTiles(launcher, args);
}

}  // namespace yoke::cuda

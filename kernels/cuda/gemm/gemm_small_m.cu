// The small-M GEMM, which is bound by memory bandwidth: a block has 32 rows of the matrix, and
// splits K among its warps.
#include <algorithm>

#include "common/base/arithmetic.h"
#include "common/program/cuda_scratch.h"
#include "kernels/cuda/gemm/gemm_block.cuh"

namespace yoke::cuda {
namespace {

constexpr int kMostWarps = 8;
constexpr int kResidentWarps = 2 * kMostWarps;  // On a multiprocessor.
constexpr int kEights = kSmallMTileRows / 8;
constexpr int kWarpQuads = kSmallMTileRows * kWarpRows / 4;
static_assert(kSmallMTileRows >= kMinTileRows);

struct SmallMArgs {
  GemmProblem problem;
  // A matrix that takes one wave of blocks is fetched at once. A larger one would flood the cache.
  bool is_one_wave;
};

template <typename Format>
__global__ void __launch_bounds__(kMostWarps* kWarp, 2)
    SmallMGemm(const __grid_constant__ SmallMArgs args) {
  const GemmProblem& problem = args.problem;
  // A grouped GEMM's tiles may come from the previous kernel.
  const bool grouped = problem.slots != nullptr;
  if (grouped && !problem.shares_input) AwaitPrevious();
  const TileWork work(problem, kSmallMTileRows);
  if (work.matrix == nullptr) {
    if (blockIdx.y == 0) AwaitPrevious();
    return;
  }
  const int warps = blockDim.x / kWarp;
  const int columns = problem.matrix.columns;
  const int slabs = (columns + kSlabColumns - 1) / kSlabColumns;
  SlabWeights<Format> weights(work.matrix, problem.matrix, blockIdx.x * kWarpRows);
  weights.Request(Warp());
  StageCodebook<Format>();
  weights.PaceRows(threadIdx.x, blockDim.x);
  weights.PrefetchRows(threadIdx.x, blockDim.x, args.is_one_wave);
  weights.PrefetchSlab(Warp() + warps);
  const uint4* inputs[kEights];
#pragma unroll
  for (int i = 0; i < kEights; ++i) {
    const int64_t row = InputRow(problem, work.ClampedRow(8 * i + LaneRow()));
    inputs[i] =
        reinterpret_cast<const uint4*>(static_cast<const half*>(problem.input) + row * columns);
  }
  __syncthreads();
  if (!problem.shares_input) AwaitPrevious();
  AllowNext();

  Results results[kEights] = {};
#pragma unroll 1
  for (int slab = Warp(); slab < slabs; slab += warps) {
    const int group = slab * kSlabGroups + LaneColumn();
    const bool inside = group * kGroupWeights < columns;
    weights.PrefetchSlab(slab + 2 * warps);

    uint4 x[kEights][4];
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        x[i][j] = inside && 8 * i + LaneRow() < work.rows ? inputs[i][4 * group + j] : uint4{};
      }
    }
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      QuarterSlab a;
      weights.Unpack(quarter, slab + warps < slabs ? slab + warps : slab, a);
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        if (8 * i < work.rows) MultiplyEight(a, x[i][quarter], results[i]);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kEights; ++i) {
    StageResults(results[i], 8 * i, Shared<float4>() + Warp() * kWarpQuads);
  }
  AwaitPrevious();
  __syncthreads();
  const int quad = threadIdx.x % 8;
  const GemmOutput output = OutputOf(problem);
  const OutputQuad out(output, blockIdx.x * kWarpRows + 4 * quad, problem.matrix.rows);
#pragma unroll 1
  for (int i = threadIdx.x / 8; i < work.rows; i += blockDim.x / 8) {
    const int row = work.OutputRow(i);
    const float4 old = out.Read(row);
    float4 sum = {};
#pragma unroll 1
    for (int warp = 0; warp < warps; ++warp) {
      sum = sum + Shared<float4>()[warp * kWarpQuads + ResultIndex(i, quad)];
    }
    out.Write(row, old, sum);
  }
}

// As few warps as fill a large GPU twice, since each one adds to the final reduction. Their number
// sets the order of that reduction, so it must not depend on the card.
int ChooseWarps(int blocks, int slabs) {
  constexpr int kMultiprocessors = 132;
  const int wanted = DivideUp(2 * kResidentWarps * kMultiprocessors, blocks);
  const int warps = std::clamp(wanted, 2, kMostWarps);
  return DivideUp(slabs, DivideUp(slabs, warps));
}

}  // namespace

void LaunchSmallMGemm(Launcher& launcher, const GemmProblem& problem, int tiles) {
  const int blocks = DivideUp(problem.matrix.rows, kWarpRows);
  const int all_blocks = blocks * tiles * problem.batch;
  const int warps = ChooseWarps(all_blocks, DivideUp(problem.matrix.columns, kSlabColumns));
  const Grid grid = {dim3(blocks, tiles, problem.batch), warps * kWarp,
                     warps * kWarpQuads * static_cast<int>(sizeof(float4))};
  const SmallMArgs args = {
      problem, all_blocks * warps <= kResidentWarps * launcher.traits().multiprocessors};
  WithFormat(problem.matrix.type,
             [&]<typename Format>(Format) { launcher.Launch(SmallMGemm<Format>, grid, args); });
}

}  // namespace yoke::cuda

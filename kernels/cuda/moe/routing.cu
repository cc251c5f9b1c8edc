#include <algorithm>

#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/planes.cuh"
#include "kernels/cuda/gemm/scaled_quad.cuh"
#include "kernels/cuda/moe/choose_experts.cuh"
#include "kernels/cuda/moe/routing.h"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 256;

// A block of the router's GEMM. Each half of its threads takes half of a step's columns, and
// each thread four rows and four experts.
constexpr int kTileRows = 64;
constexpr int kTileExperts = 32;
constexpr int kStepColumns = 128;
constexpr int kRowQuads = kStepColumns / 4 + 1;  // The odd length spreads rows over the banks.

struct RouterArgs {
  int rows;
  const half* input;
  Matrix router;
  float* logits;
};

__global__ void __launch_bounds__(kThreads, 2) MultiplyByRouter(RouterArgs args) {
  AwaitPrevious();
  AllowNext();
  float4* inputs = Shared<float4>();
  float4* weights = inputs + kTileRows * kRowQuads;
  const int width = args.router.columns;
  const int first_row = blockIdx.y * kTileRows;
  const int first_expert = blockIdx.x * kTileExperts;
  const int side = threadIdx.x / (kThreads / 2);
  const int thread = threadIdx.x % (kThreads / 2);
  const int my_row = thread / 8;     // And every 16th after it.
  const int my_expert = thread % 8;  // And every 8th after it.

  float sums[4][4] = {};
  for (int column = 0; column < width; column += kStepColumns) {
    if (side == 0) {
      const int expert = min(first_expert + thread % kTileExperts, args.router.rows - 1);
      const int group = column / kGroupWeights + thread / kTileExperts;
      formats::FloatTile tile = {};
      if (group * kGroupWeights < width) tile = UnpackToFloats(args.router, expert, group);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* w = tile.weights + 4 * i;
        weights[thread % kTileExperts * kRowQuads + thread / kTileExperts * 8 + i] = {w[0], w[1],
                                                                                      w[2], w[3]};
      }
    } else {
      const bool inside = column + 4 * Lane() < width;
#pragma unroll
      for (int i = 0; i < kTileRows / 4; ++i) {
        const int row = 4 * i + thread / kWarp;
        const half* source =
            args.input + int64_t{min(first_row + row, args.rows - 1)} * width + column;
        inputs[row * kRowQuads + Lane()] =
            UnpackHalves(inside ? reinterpret_cast<const uint2*>(source)[Lane()] : uint2{});
      }
    }
    __syncthreads();
#pragma unroll 4
    for (int quad = side * kStepColumns / 8; quad < (side + 1) * kStepColumns / 8; ++quad) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        sums[i / 4][i % 4] =
            AddDot(sums[i / 4][i % 4], inputs[(my_row + i / 4 * 16) * kRowQuads + quad],
                   weights[(my_expert + i % 4 * 8) * kRowQuads + quad]);
      }
    }
    __syncthreads();
  }

  float* other_side = Shared<float>() + thread;
#pragma unroll
  for (int i = 0; i < 16 && side == 1; ++i) other_side[i * kThreads] = sums[i / 4][i % 4];
  __syncthreads();
  if (side == 1) return;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int row = first_row + my_row + i / 4 * 16;
    const int expert = first_expert + my_expert + i % 4 * 8;
    if (row >= args.rows || expert >= args.router.rows) continue;
    args.logits[row * args.router.rows + expert] = sums[i / 4][i % 4] + other_side[i * kThreads];
  }
}

struct GroupArgs {
  const RowPlace* places;
  const float* logits;
  Choice* choices;
  PairsByExpert groups;
};

// Lists the tiles by expert, so that a range of experts is a range of tiles, and the tiles that
// share weights run together. Takes a warp.
YOKE_DEVICE void ListTiles(const PairsByExpert& groups, const volatile int32_t* counts) {
  constexpr int kPerLane = kMaxExperts / kWarp;
  const int per_lane = (groups.experts + kWarp - 1) / kWarp;
  const int shift = __ffs(groups.tile_rows) - 1;
  int tiles[kPerLane];
  int own = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = Lane() * per_lane + i;
    const int count = i < per_lane && expert < groups.experts ? counts[expert] : 0;
    own += tiles[i] = (count + groups.tile_rows - 1) >> shift;
  }
  int end = own;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, end, distance);
    if (Lane() >= distance) end += before;
  }
  ExpertTile* out = groups.tiles + end - own;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
#pragma unroll 1
    for (int tile = 0; tile < tiles[i]; ++tile) *out++ = {Lane() * per_lane + i, tile << shift};
  }
  if (Lane() == kWarp - 1) groups.counts[groups.experts] = end;
}

// A warp for each row. The order within an expert's list varies from run to run, and no result
// depends on it. One block keeps the counts in shared memory; several need them cleared first.
__global__ void __launch_bounds__(1024) GroupRows(GroupArgs args) {
  __shared__ int32_t block_counts[kMaxExperts];
  const PairsByExpert& groups = args.groups;
  const bool alone = gridDim.x == 1;
  int32_t* counts = alone ? block_counts : groups.counts;
  for (int i = threadIdx.x; i < groups.experts; i += blockDim.x) block_counts[i] = 0;
  __syncthreads();
  AwaitPrevious();
  AllowNext();

  const int row = blockIdx.x * blockDim.x / kWarp + Warp();
  if (row < groups.rows) {
    const bool padding = args.places[row].slot < 0;
    const Choice choice =
        ChooseExperts(args.logits + row * groups.experts, groups.experts, groups.experts_per_row);
    const int pair = row * groups.experts_per_row + Lane();
    if (Lane() < groups.experts_per_row) args.choices[pair] = padding ? Choice{-1, 0} : choice;
    if (Lane() < groups.experts_per_row && !padding) {
      groups.pairs[choice.expert * groups.rows + atomicAdd(counts + choice.expert, 1)] = pair;
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; alone && i < groups.experts; i += blockDim.x)
    groups.counts[i] = counts[i];
  if (Warp() > 0) return;
  // The place for the number of tiles first counts the blocks that are done. The last goes on.
  int done = 0;
  if (!alone && Lane() == 0) {
    __threadfence();
    done = atomicAdd(counts + groups.experts, 1);
    __threadfence();
  }
  if (__shfl_sync(kAllLanes, done, 0) == gridDim.x - 1) ListTiles(groups, counts);
}

struct SumArgs {
  int experts_per_row;
  const Choice* choices;
  Experts experts;
  const uint2* halves;
  const uint8_t* exponents;
  Sum sum;
};

// The grid is (rows, pieces of a row).
__global__ void __launch_bounds__(kThreads) SumRow(SumArgs args) {
  // The row's pairs whose experts are here, by id.
  __shared__ int pairs[kMaxExpertsPerRow];
  __shared__ float factors[kMaxExpertsPerRow];
  bool here = false;
  if (Warp() == 0) {
    const int pair = blockIdx.x * args.experts_per_row + Lane();
    const Choice choice = Lane() < args.experts_per_row ? args.choices[pair] : Choice{-1, 0};
    here = choice.expert >= args.experts.first && choice.expert < args.experts.end &&
           args.experts.slots[choice.expert] != nullptr;
    int place = 0;
    for (int i = 0; i < args.experts_per_row; ++i) {
      place += __shfl_sync(kAllLanes, here ? choice.expert : kMaxExperts, i) < choice.expert;
    }
    if (here) pairs[place] = pair, factors[place] = choice.weight * args.sum.scale;
  }
  const int count = __syncthreads_count(here);
  AwaitPrevious();
  AllowNext();

  const int quads = args.sum.rows.width / 4;
  const int quad = blockIdx.y * kThreads + threadIdx.x;
  if (quad >= quads || (count == 0 && args.sum.keep)) return;
  float4* out = reinterpret_cast<float4*>(args.sum.rows.data) + int64_t{blockIdx.x} * quads + quad;
  float4 total = args.sum.keep ? *out : float4{};
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const int64_t index = int64_t{pairs[i]} * quads + quad;
    const float4 x = ScaledQuad{args.halves[index], args.exponents[index]}.values();
    total = {fmaf(x.x, factors[i], total.x), fmaf(x.y, factors[i], total.y),
             fmaf(x.z, factors[i], total.z), fmaf(x.w, factors[i], total.w)};
  }
  *out = total;
}

}  // namespace

void RouterGemm(Launcher& launcher, int rows, const void* input, const Matrix& router,
                float* logits) {
  const dim3 blocks(DivideUp(router.rows, kTileExperts), DivideUp(rows, kTileRows));
  launcher.Launch(MultiplyByRouter,
                  {blocks, kThreads, (kTileRows + kTileExperts) * kRowQuads * int{sizeof(float4)}},
                  {rows, static_cast<const half*>(input), router, logits});
}

void GroupByExpert(Launcher& launcher, const RowPlace* places, const float* logits, void* choices,
                   const PairsByExpert& groups) {
  const int block_rows = groups.rows <= kWarp ? groups.rows : kThreads / kWarp;
  const int blocks = DivideUp(groups.rows, block_rows);
  if (blocks > 1) launcher.Clear(groups.counts, (groups.experts + 1) * int64_t{sizeof(int32_t)});
  launcher.Launch(GroupRows, {dim3(blocks), block_rows * kWarp},
                  {places, logits, static_cast<Choice*>(choices), groups});
}

void SumExperts(Launcher& launcher, int rows, int experts_per_row, const void* choices,
                const Experts& experts, const GemmOutput& outputs, const Sum& sum) {
  launcher.Launch(SumRow, {dim3(rows, DivideUp(sum.rows.width / 4, kThreads)), kThreads},
                  {experts_per_row, static_cast<const Choice*>(choices), experts,
                   static_cast<const uint2*>(outputs.data), outputs.exponents, sum});
}

}  // namespace yoke::cuda

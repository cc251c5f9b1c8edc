// The large-M GEMM with Hopper's wgmma: a persistent, warp-specialised kernel. Two warpgroups
// dequantise and multiply, while a third fills the pipeline.
#pragma once

#include "kernels/cuda/gemm/large_m_epilogue.cuh"
#include "kernels/cuda/gemm/large_m_pipeline.cuh"

namespace yoke::cuda {

inline constexpr int kWgmmaThreads = (kLargeMWarps + 2 * kRoleWarps) * kWarp;

#ifdef YOKE_WGMMA
inline constexpr int kLargeMThreads = kWgmmaThreads;

YOKE_DEVICE void AwaitStage(uint32_t step) {
  AwaitBarrier(BarriersOf(step).filled, ParityOf(step));
}

YOKE_DEVICE void ReleaseStage(uint32_t step) {
  __syncwarp();
  if (Lane() == 0) Arrive(BarriersOf(step).emptied);
}

// Starts a batch of its own.
template <int kRows>
YOKE_DEVICE void MultiplyQuarter(const QuarterSlab& a, SharedOperand input, int first_piece,
                                 TileResults& results) {
  WgmmaFence();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Wgmma<kRows>([&](int eight) { return results[eight][i % 2]; }, a[i % 2][i / 2],
                 input.After(first_piece + i / 2 * 2));
  }
  WgmmaCommit();
}

YOKE_DEVICE void MultiplyQuarter(QuarterSlab& a, SharedOperand input, int first_piece, int rows,
                                 TileResults& results) {
  Pin(a);
  if (rows > 96) {
    MultiplyQuarter<128>(a, input, first_piece, results);
  } else if (rows > 64) {
    MultiplyQuarter<96>(a, input, first_piece, results);
  } else {
    MultiplyQuarter<64>(a, input, first_piece, results);
  }
}

// A quarter of a slab is dequantised while the one before it is multiplied. No batch outlasts an
// iteration, or ptxas would keep its operands' registers for each format apart. Starts at the stage
// of `step`, which has been filled, and advances `step`.
template <typename Weights>
YOKE_DEVICE void MultiplyTile(const Tile& tile, Weights& weights, uint32_t& step,
                              TileResults& results) {
  const int rows = Uniform(tile.rows);
  const int end_slab = Uniform(tile.end_slab);
  int slab = Uniform(tile.first_slab);
  memset(results, 0, sizeof(results));
  Pin(results);
  QuarterSlab a[2];
  weights.Unpack(0, slab + 1, a[0]);
#pragma unroll 1
  do {
    const uint4* stage = StageOf(Uniform(step));
    ++slab;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      MultiplyQuarter(a[quarter % 2], SharedOperand(stage + quarter / 2 * kStagePieces / 2),
                      quarter % 2 * 4, rows, results);
      WgmmaWait<1>();
      weights.Unpack((quarter + 1) % 4, slab, a[1 - quarter % 2]);
    }
    Pin(a[0]);
    if (slab < end_slab) AwaitStage(step + 1);
    WgmmaWait<0>();
    ReleaseStage(step++);
  } while (slab < end_slab);
  Pin(results);
}

YOKE_DEVICE void ConsumeTiles(const LargeMArgs& args) {
#pragma unroll 1
  for (uint32_t index = 0, step = 0;; ++index) {
    AwaitStage(step);
    const Pipeline::Job& job = JobOf(index);
    const Tile& tile = job.tile;
    if (Uniform(tile.matrix == nullptr)) break;
    TileResults results;
    WithTileWeights(args, tile, [&](auto& weights) YOKE_INLINED {
      MultiplyTile(tile, weights, step, results);
    });
    WriteTile(args, tile, 1, kAllQuads, [&](int i) { return job.output_rows[i]; }, results);
  }
}

YOKE_DEVICE void RunTiles(const LargeMArgs& args) {
  if (threadIdx.x < kWgmmaStages) {
    InitBarrier(BarriersOf(threadIdx.x).landed, kRoleThreads);
    InitBarrier(BarriersOf(threadIdx.x).filled, kRoleThreads);
    InitBarrier(BarriersOf(threadIdx.x).emptied, kLargeMWarps);
  }
  StageCodebooks();
  __syncthreads();
  AwaitPrevious();
  AllowNext();
  // The producers give registers to the accumulators.
  if (Uniform(Warp()) < kLargeMWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    ConsumeTiles(args);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    Uniform(Warp()) < kLargeMWarps + kRoleWarps ? LoadInputs(args) : InterleaveInputs(args);
  }
}
#endif

}  // namespace yoke::cuda

// The large-M GEMM with Hopper's wgmma: a persistent, warp-specialised kernel. Two warpgroups
// dequantise and multiply, while a third fills the pipeline.
#pragma once

#include "kernels/cuda/gemm/large_m_epilogue.cuh"
#include "kernels/cuda/gemm/large_m_pipeline.cuh"

namespace yoke::cuda {

inline constexpr int kWgmmaThreads = (kLargeMWarps + kProducerWarps) * kWarp;

#ifdef YOKE_WGMMA
inline constexpr int kLargeMThreads = kWgmmaThreads;

YOKE_DEVICE void AwaitStage(uint32_t step) {
  AwaitBarrier(HeaderOf(step).filled, step / kWgmmaStages % 2);
}

YOKE_DEVICE void ReleaseStage(uint32_t step) {
  __syncwarp();
  if (Lane() == 0) Arrive(HeaderOf(step).emptied);
}

// The two warpgroups take turns on the tensor cores, so that each dequantises while the other
// multiplies. Barriers 1 and 2 give them their turns.
YOKE_DEVICE void AwaitTurn() { asm volatile("bar.sync %0, 256;" ::"r"(1 + Warp() / 4) : "memory"); }
YOKE_DEVICE void PassTurn() {
  asm volatile("bar.arrive %0, 256;" ::"r"(2 - Warp() / 4) : "memory");
}

template <int kRows>
YOKE_DEVICE void MultiplyHalf(const HalfSlab& a, SharedOperand input, TileResults& results) {
  WgmmaFence();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    Wgmma<kRows>([&](int eight) { return results[eight][i % 2]; }, a[i % 2][i / 2],
                 input.After(i / 2 * 2));
  }
  WgmmaCommit();
  PassTurn();
  WgmmaWait<0>();
}

YOKE_DEVICE void MultiplyHalf(HalfSlab& a, SharedOperand input, int rows, TileResults& results) {
  Pin(a);
  AwaitTurn();
  if (rows > 96) {
    MultiplyHalf<128>(a, input, results);
  } else if (rows > 64) {
    MultiplyHalf<96>(a, input, results);
  } else if (rows > 32) {
    MultiplyHalf<64>(a, input, results);
  } else {
    MultiplyHalf<32>(a, input, results);
  }
}

// Starts at the stage of `step`, which has been filled, and leaves `step` at the tile's last.
YOKE_DEVICE void MultiplyTile(const LargeMArgs& args, uint32_t& step, TileResults& results) {
  const Tile& tile = HeaderOf(step).tile;
  const int rows = Uniform(tile.rows);
  const int end_slab = Uniform(tile.end_slab);
  int slab = Uniform(tile.first_slab);
  TileWeights weights(args, tile);
#pragma unroll 1
  for (;; ReleaseStage(step++)) {
    const auto& stage = Shared<Pipeline>()->stages[Uniform(step) % kWgmmaStages];
    HalfSlab a;
    weights.Unpack<0>(slab, a);
    AwaitStage(step);
    MultiplyHalf(a, SharedOperand(stage[0]), rows, results);
    weights.Unpack<1>(slab, a);
    MultiplyHalf(a, SharedOperand(stage[1]), rows, results);
    if (++slab == end_slab) break;
  }
  Pin(results);
}

YOKE_DEVICE void ConsumeTiles(const LargeMArgs& args) {
  if (Warp() / 4 == 1) PassTurn();
#pragma unroll 1
  for (uint32_t step = 0;; ReleaseStage(step++)) {
    AwaitStage(step);
    const Tile& tile = HeaderOf(step).tile;
    if (Uniform(tile.matrix == nullptr)) break;
    TileResults results = {};
    Pin(results);
    MultiplyTile(args, step, results);
    const Pipeline::Header& last = HeaderOf(step);
    WriteTile(args, last.tile, 1, kAllQuads, [&](int i) { return last.output_rows[i]; }, results);
  }
  if (Warp() / 4 == 0) AwaitTurn();
}

YOKE_DEVICE void RunTiles(const LargeMArgs& args) {
  if (threadIdx.x < kWgmmaStages) {
    InitBarrier(HeaderOf(threadIdx.x).filled, kProducerThreads);
    InitBarrier(HeaderOf(threadIdx.x).emptied, kLargeMWarps);
  }
  __syncthreads();
  AwaitPrevious();
  AllowNext();
  // The producers give registers to the accumulators.
  if (Uniform(Warp()) < kLargeMWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    ConsumeTiles(args);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    ProduceTiles(args);
  }
}
#endif

}  // namespace yoke::cuda

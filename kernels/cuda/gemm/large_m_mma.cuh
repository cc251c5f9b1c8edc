// The large-M GEMM's main loop with mma.sync, for cards without wgmma.
#pragma once

#include "kernels/cuda/gemm/large_m_tile.cuh"
#include "kernels/cuda/wgmma.cuh"

#ifndef YOKE_WGMMA
namespace yoke::cuda {

// A swizzle: the pieces that a quarter of a warp reads together, i, i + 4, i + 8 and i + 12 of two
// rows, lie in different banks.
YOKE_DEVICE int PieceIndex(int row, int piece) {
  return row * kRowPieces + (piece ^ piece / 8 ^ row % 2 * 2);
}

// Adds half a slab's product for the first `rows` input rows, rounded up to a multiple of 32.
// Inputs are read one step ahead of their use.
YOKE_DEVICE void MultiplyHalf(const HalfSlab& a, const uint4* stage, int half, int rows,
                              Results (&results)[kLargeMEights]) {
  const auto read = [&](int eight, int eighth) {
    return stage[eight % kLargeMEights * 8 * kRowPieces +
                 PieceIndex(LaneRow(), 4 * LaneColumn() + 2 * half + eighth)];
  };
  uint4 x[2] = {read(0, 0), read(1, 0)};
#pragma unroll
  for (int eight = 0; eight < kLargeMEights; eight += 2) {
    if (eight % 4 == 0 && eight > 0 && eight * 8 >= rows) break;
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

template <typename Format>
YOKE_DEVICE void MultiplyTile(const GemmProblem& problem, const TileWork& work,
                              SlabWeights<Format>& weights, int slabs,
                              Results (&results)[kLargeMEights]) {
  constexpr int kRowStep = kLargeMThreads / kRowPieces;
  const int row = threadIdx.x / kRowPieces;
  const int piece = threadIdx.x % kRowPieces;
  const InputRows input(problem, work, row, kRowStep);
  const auto stage = [](int slab) { return Shared<uint4>() + slab % kMmaStages * kStagePieces; };
  const auto request_input = [&](int slab) {
    uint4* first = stage(slab) + PieceIndex(row, piece);
    input.Copy(
        slab * kRowPieces + piece, [&](int i) { return first + i * kLargeMThreads; },
        (work.rows + kRowStep - 1) / kRowStep);
  };

  request_input(0);
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      HalfSlab a;
      weights.Unpack(half, a);
      if (half == 0) AwaitCopies();
      if (slab + 1 < slabs) half == 0 ? request_input(slab + 1) : weights.Request(slab + 1);
      MultiplyHalf(a, stage(slab), half, work.rows, results);
    }
  }
}

}  // namespace yoke::cuda
#endif

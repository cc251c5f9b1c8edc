// The large-M GEMM's main loop with Hopper's wgmma, which reads the input from shared memory and
// runs while the warps dequantise the next weights.
#pragma once

#include "kernels/cuda/gemm/large_m_tile.cuh"
#include "kernels/cuda/wgmma.cuh"

#ifdef YOKE_WGMMA
namespace yoke::cuda {

// A lane unpacks a whole group, while the tensor cores expect the four lanes of a row to alternate
// in pairs of values. So the input is rearranged to match: piece 4e + i of a row gets pair i of
// eighth e of each of the four groups. A stage holds the rows' first halves, then their second.
//
// Each warp copies and rearranges its own 16 rows, so that no barrier lies between the two.
class InterleavedInput {
 public:
  YOKE_DEVICE InterleavedInput(const GemmProblem& problem, const TileWork& work)
      : rows_(problem, work, FirstRow(), 2), has_rows_(Warp() * 16 < work.rows) {}

  static YOKE_DEVICE uint4* Stage(int slab) {
    return Shared<uint4>() + slab % kWgmmaStages * kStagePieces;
  }
  static constexpr int kHalfPieces = kStagePieces / 2;

  YOKE_DEVICE void Request(int slab) const {
    if (!has_rows_) return;
    const int piece = Lane() % kRowPieces;
    rows_.Copy(slab * kRowPieces + piece,
               [&](int i) { return Landing(slab, FirstRow() + 2 * i, piece / 4, piece % 4); });
  }

  // Waits for the warp's copies, and rearranges a slab of them.
  YOKE_DEVICE void Interleave(int slab) const {
    AwaitOwnCopies();
    __syncwarp();
    if (!has_rows_) return;
    const int row = Warp() * 16 + Lane() / 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int eighth = 2 * half + Lane() % 2;
      uint4 x[4];
#pragma unroll
      for (int group = 0; group < 4; ++group) x[group] = *Landing(slab, row, group, eighth);
      *At(slab, row, eighth, 0) = {x[0].x, x[1].x, x[2].x, x[3].x};
      *At(slab, row, eighth, 1) = {x[0].y, x[1].y, x[2].y, x[3].y};
      *At(slab, row, eighth, 2) = {x[0].z, x[1].z, x[2].z, x[3].z};
      *At(slab, row, eighth, 3) = {x[0].w, x[1].w, x[2].w, x[3].w};
    }
    FenceAsyncProxy();
  }

 private:
  static YOKE_DEVICE int FirstRow() { return Warp() * 16 + Lane() / kRowPieces; }

  static YOKE_DEVICE uint4* At(int slab, int row, int eighth, int i) {
    return Stage(slab) + eighth / 2 * kHalfPieces + row * 8 + ((eighth % 2 * 4 + i) ^ row % 8);
  }

  // Where a copy puts a piece: among the four that it will be spread over, and in a free bank.
  static YOKE_DEVICE uint4* Landing(int slab, int row, int group, int eighth) {
    return At(slab, row, eighth, group ^ (eighth & 2));
  }

  const InputRows rows_;
  const bool has_rows_;
};

// For the first 64 * kChunks input rows.
template <int kChunks, typename Format>
YOKE_DEVICE void MultiplyChunks(SlabWeights<Format>& next, const InterleavedInput& input, int slabs,
                                Results (&results)[kLargeMEights]) {
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab) {
    const SlabWeights<Format> weights = next;
    const SharedOperand stage(InterleavedInput::Stage(slab));
#pragma unroll
    for (int eighth = 0; eighth < 4; ++eighth) {
      WgmmaWait<1>();
      HalfSlab a;  // Only the eighth that is used is computed.
      weights.Unpack(eighth / 2, a);
      const int first_step = eighth % 2 * 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) Pin(a[i % 2][first_step + i / 2]);
      if (eighth == 0) __syncthreads();
      WgmmaFence();
#pragma unroll
      for (int i = 0; i < 4 * kChunks; ++i) {
        const int pair = i % 2;
        const int chunk = i / 2 % kChunks;
        const int step = first_step + i / 2 / kChunks;
        Wgmma([&](int eight) { return results[8 * chunk + eight][pair]; }, a[pair][step],
              stage.After(eighth / 2 * InterleavedInput::kHalfPieces + chunk * 64 * 8 + 2 * step));
      }
      WgmmaCommit();
      if (eighth == 1 && slab + 1 < slabs) input.Interleave(slab + 1);
      if (eighth == 1 && slab + 2 < slabs) input.Request(slab + 2);
      if (eighth == 2) next.Request(slab + 1);
    }
  }
  WgmmaWait<0>();
  Pin(results);
}

template <typename Format>
YOKE_DEVICE void MultiplyTile(const GemmProblem& problem, const TileWork& work,
                              SlabWeights<Format>& weights, int slabs,
                              Results (&results)[kLargeMEights]) {
  const InterleavedInput input(problem, work);
  input.Request(0);
  if (slabs > 1) input.Request(1);
  input.Interleave(0);
  Pin(results);
  // The shuffle tells the compiler that a warp takes one branch as a whole.
  if (__shfl_sync(kAllLanes, work.rows, 0) > 64) {
    MultiplyChunks<2>(weights, input, slabs, results);
  } else {
    MultiplyChunks<1>(weights, input, slabs, results);
  }
}

}  // namespace yoke::cuda
#endif

// The large-M GEMM with mma.sync, for cards without wgmma: a block for each tile.
//
// A GeForce multiplies twice as fast if it accumulates in float16. So quantised weights are summed
// that way over 64 columns at a time, which rounds far less than 8-bit activations would. Sums that
// overflow are computed again in float32.
#pragma once

#include "kernels/cuda/gemm/large_m_epilogue.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace yoke::cuda {

inline constexpr int kMmaThreads = kLargeMWarps * kWarp;
inline constexpr int kMmaStages = 2;
inline constexpr int kMmaSharedBytes = kMmaStages * kStagePieces * sizeof(uint4);

#ifndef YOKE_WGMMA
inline constexpr int kLargeMThreads = kMmaThreads;

// A swizzle: the pieces that a quarter of a warp reads together, i, i + 4, i + 8 and i + 12 of two
// rows, lie in different banks.
YOKE_DEVICE int PieceIndex(int row, int piece) {
  return row * kRowPieces + (piece ^ piece / 8 ^ row % 2 * 2);
}

// A thread copies the same piece of every 16th row of a slab.
class InputStages {
 public:
  YOKE_DEVICE InputStages(const GemmProblem& problem, const Tile& tile)
      : problem_(problem), rows_(tile.rows) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) first_pieces_[i] = tile.OutputRow(FirstRow() + i * kRowStep);
#pragma unroll
    for (uint32_t& piece : first_pieces_) piece = Tile::InputPiece(problem, piece);
  }

  static YOKE_DEVICE uint4* Stage(int slab) {
    return Shared<uint4>() + slab % kMmaStages * kStagePieces;
  }

  // Pieces past a row's end are zero.
  YOKE_DEVICE void Request(int slab) const {
    const int piece = slab * kRowPieces + threadIdx.x % kRowPieces;
    const bool inside = piece * 8 < problem_.matrix.columns;
    const uint4* source = static_cast<const uint4*>(problem_.input) + (inside ? piece : 0);
    uint4* target = Stage(slab) + PieceIndex(FirstRow(), threadIdx.x % kRowPieces);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i * kRowStep < rows_)
        CopyAsync(target + i * kMmaThreads, source + first_pieces_[i], inside);
    }
  }

 private:
  static constexpr int kRowStep = kMmaThreads / kRowPieces;
  static constexpr int kCount = kLargeMTileRows / kRowStep;

  static YOKE_DEVICE int FirstRow() { return threadIdx.x / kRowPieces; }

  const GemmProblem& problem_;
  const int rows_;
  uint32_t first_pieces_[kCount];
};

// Volta's MMA takes dozens of instructions. With a copy of them all in each format's loop, ptxas
// would need over 20 GB.
#if __CUDA_ARCH__ >= 750
#define YOKE_MMA_LOOP YOKE_DEVICE
#else
#define YOKE_MMA_LOOP __device__ __noinline__
#endif

// Adds half a slab's product for the first `rows` input rows, rounded up to a multiple of 16.
// Inputs are read one step ahead of their use.
template <bool kHalfSums>
YOKE_MMA_LOOP void MultiplyHalf(const QuarterSlab (&a)[2], const uint4* stage, int half, int rows,
                                TileResults& results) {
  const uint4* firsts[2] = {stage + PieceIndex(LaneRow(), 4 * LaneColumn() + 2 * half),
                            stage + PieceIndex(LaneRow(), 4 * LaneColumn() + 2 * half + 1)};
  const auto read = [&](int eight, int eighth) {
    return firsts[eighth][eight % kLargeMEights * 8 * kRowPieces];
  };
  uint4 x[2] = {read(0, 0), read(1, 0)};
#pragma unroll
  for (int eight = 0; eight < kLargeMEights; eight += 2) {
    if (eight > 0 && eight * 8 >= rows) break;
    uint32_t sums[2][2][2] = {};
#pragma unroll
    for (int eighth = 0; eighth < 2; ++eighth) {
      const uint4 now[2] = {x[0], x[1]};
      x[0] = read(eight + 2 * eighth, 1 - eighth);
      x[1] = read(eight + 2 * eighth + 1, 1 - eighth);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (kHalfSums) {
          MultiplyEight(a[eighth], now[i], sums[i]);
        } else {
          MultiplyEight(a[eighth], now[i], results[eight + i]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 && kHalfSums; ++i)
      AddHalves(results[eight + i / 2][i % 2], sums[i / 2][i % 2]);
  }
}

// The weights are multiplied by `gain`.
template <typename Weights>
YOKE_DEVICE void MultiplyTile(const Tile& tile, Weights& weights, const InputStages& input,
                              bool has_half_sums, float gain, TileResults& results) {
  weights.PrefetchSlab(tile.first_slab + 1);
  weights.PaceRows(Lane(), kWarp);
  weights.PrefetchRows(Lane(), kWarp, false);
#pragma unroll 1
  for (int step = 2 * tile.first_slab; step < 2 * tile.end_slab; ++step) {
    const int slab = step / 2;
    QuarterSlab a[2];
    if (step % 2 == 0) {
      weights.PrefetchSlab(slab + 2);
      weights.Unpack(0, slab + 1, a[0], gain);
      weights.Unpack(1, slab + 1, a[1], gain);
      AwaitCopies();
      if (slab + 1 < tile.end_slab) input.Request(slab + 1);
    } else {
      weights.Unpack(2, slab + 1, a[0], gain);
      weights.Unpack(3, slab + 1, a[1], gain);
    }
    if (has_half_sums) {
      MultiplyHalf<kHalfSumsAreFaster>(a, InputStages::Stage(slab), step % 2, tile.rows, results);
    } else {
      MultiplyHalf<false>(a, InputStages::Stage(slab), step % 2, tile.rows, results);
    }
  }
}

// The lane's quads in the tile that hold an infinity or a NaN.
YOKE_DEVICE uint32_t OverflowedQuads(const TileResults& results, int rows) {
  uint32_t quads = 0;
#pragma unroll
  for (int i = 0; i < kLaneQuads; ++i) {
    const float4 quad = QuadOf(results, i);
    if (RowOfQuad(i) < rows && !isfinite(quad.x + quad.y + quad.z + quad.w)) quads |= 1U << i;
  }
  return quads;
}

// A power of two that brings the float16 sums near the size of the inputs, and so keeps them clear
// of the subnormal numbers.
YOKE_DEVICE float HalfSumGain(float weight_scale) {
  constexpr int kExponentBits = 0x7F800000;
  return __int_as_float(__float_as_int(fmaxf(16 * fabsf(weight_scale), 0x1p-8F)) & kExponentBits);
}

// Only the quads that overflowed take the second pass, so that no row's result depends on the other
// rows of its tile.
YOKE_DEVICE void RunTiles(const LargeMArgs& args) {
  StageCodebooks();
  __syncthreads();
  AwaitPrevious();
  AllowNext();
  const Tile tile = FindTile(args, blockIdx.x);
  if (tile.matrix == nullptr) return;
  const InputStages input(args.problem, tile);
  uint32_t quads = kAllQuads;
#pragma unroll 1
  for (bool has_half_sums = kHalfSumsAreFaster && !args.parts[tile.part].is_float;;
       has_half_sums = false) {
    const float gain = has_half_sums ? HalfSumGain(WeightScale(args, tile.part, tile.expert)) : 1;
    TileResults results = {};
    input.Request(tile.first_slab);
    WithTileWeights(args, tile, [&](auto& weights) YOKE_INLINED {
      MultiplyTile(tile, weights, input, has_half_sums, gain, results);
    });
    const uint32_t overflowed = has_half_sums ? OverflowedQuads(results, tile.rows) : 0;
    WriteTile(
        args, tile, __frcp_rn(gain), quads & ~overflowed, [&](int i) { return tile.OutputRow(i); },
        results);
    if (!has_half_sums || !__syncthreads_or(overflowed != 0)) return;
    quads = overflowed;
  }
}
#endif

}  // namespace yoke::cuda

// The shape of the large-M GEMM's block, and the copying of its input.
#pragma once

#include "kernels/cuda/gemm/gemm_block.cuh"

namespace yoke::cuda {

inline constexpr int kLargeMWarps = 8;
inline constexpr int kLargeMThreads = kLargeMWarps * kWarp;
inline constexpr int kLargeMEights = kLargeMTileRows / 8;

// A pipeline stage holds one slab of the input, as 16-byte pieces.
inline constexpr int kRowPieces = kSlabColumns / 8;
inline constexpr int kStagePieces = kLargeMTileRows * kRowPieces;
inline constexpr int kMmaStages = 2;
inline constexpr int kWgmmaStages = 4;

// The input rows of which a thread copies one piece in each slab.
class InputRows {
 public:
  // Rows past the tile's last repeat it.
  YOKE_DEVICE InputRows(const GemmProblem& problem, const TileWork& work, int first, int step)
      : problem_(problem) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) first_pieces_[i] = work.ClampedRow(first + i * step);
#pragma unroll
    for (uint32_t& piece : first_pieces_)
      piece = InputRow(problem, piece) * (problem.matrix.columns / 8);
  }

  // Starts to copy that piece of row i to target(i), for the first `count` rows. Pieces past a
  // row's end are zero.
  template <typename Target>
  YOKE_DEVICE void Copy(int piece, Target target, int count = kCount) const {
    const bool inside = piece * 8 < problem_.matrix.columns;
    const uint4* source = static_cast<const uint4*>(problem_.input) + (inside ? piece : 0);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) CopyAsync(target(i), source + first_pieces_[i], inside);
    }
  }

 private:
  static constexpr int kCount = kStagePieces / kLargeMThreads;

  const GemmProblem& problem_;
  uint32_t first_pieces_[kCount];
};

}  // namespace yoke::cuda

// The tiles of the large-M GEMM: 256 outputs of up to 128 rows, over all of K or a split of it.
#pragma once

#include "kernels/cuda/gemm/gemm_block.cuh"
#include "kernels/cuda/gemm/large_m_shape.h"

namespace yoke::cuda {

inline constexpr int kLargeMWarps = kLargeMTileColumns / kWarpRows;  // That multiply.
inline constexpr int kLargeMEights = kLargeMTileRows / 8;
using TileResults = Results[kLargeMEights];

// A pipeline stage holds one slab of the input, as 16-byte pieces.
inline constexpr int kRowPieces = kSlabColumns / 8;
inline constexpr int kStagePieces = kLargeMTileRows * kRowPieces;

// One of the matrices that multiply the same input.
struct LargeMPart {
  Matrix matrix;
  PlaneWidths widths;
  int products;  // In a row. A gate and an up count apart.
  // Where it starts: among the column blocks, the outputs, and the products of a split.
  int first_block;
  int first_output;
  int first_sum;
  bool is_float;
};

struct LargeMArgs {
  GemmProblem problem;
  LargeMPart parts[kMostLargeMMatrices];
  int part_count;
  int column_blocks;
  int row_tiles;
  int slabs;
  LargeMShape shape;
  int split_width;  // The splits' products are [split][row][split_width].

  __host__ __device__ int tiles() const { return column_blocks * row_tiles * shape.splits; }
};

struct Tile {
  const std::byte* matrix;  // Null if there is nothing to do.
  const int32_t* pairs;     // Null unless the GEMM is grouped.
  int first_row;
  int rows;
  int part;
  int first_column;  // Among the part's products.
  int expert;
  int split;
  int first_slab;
  int end_slab;
  bool leads;  // Among the tiles that read the same weights at about the same time.

  // Where row `i` goes, or the last row if `i` is past that.
  YOKE_DEVICE int OutputRow(int i) const {
    i = min(i, rows - 1);
    return pairs != nullptr ? __ldcg(pairs + i) : first_row + i;
  }

  // The first 16-byte piece of that row's input.
  static YOKE_DEVICE uint32_t InputPiece(const GemmProblem& problem, int output_row) {
    return InputRow(problem, output_row) * (problem.matrix.columns / 8);
  }
};

YOKE_DEVICE int PartOf(const LargeMArgs& args, int column_block) {
  int part = args.part_count - 1;
  while (args.parts[part].first_block > column_block) --part;
  return part;
}

// Tiles that run at the same time should share weights as well as inputs in the L2 cache, so a
// dense GEMM's are numbered in bands of several row tiles.
YOKE_DEVICE Tile FindTile(const LargeMArgs& args, uint32_t index) {
  constexpr int kBandTiles = 8;
  const GemmProblem& problem = args.problem;
  const bool is_grouped = problem.slots != nullptr;
  const int split = index / (args.column_blocks * args.row_tiles);
  index -= split * args.column_blocks * args.row_tiles;
  uint32_t band = is_grouped ? 1 : kBandTiles;
  const int first_tile = index / (band * args.column_blocks) * band;
  index -= first_tile * args.column_blocks;
  band = min(band, args.row_tiles - first_tile);
  const int block = index / band;
  const int row_tile = first_tile + index % band;

  Tile tile = {.part = PartOf(args, block)};
  const LargeMPart& part = args.parts[tile.part];
  tile.first_column = (block - part.first_block) * kLargeMTileColumns;
  tile.split = split;
  tile.first_slab = tile.split * args.slabs / args.shape.splits;
  tile.end_slab = (tile.split + 1) * args.slabs / args.shape.splits;
  if (split >= args.shape.splits) return tile;
  if (!is_grouped) {
    tile.matrix = part.matrix.data + blockIdx.z * problem.batch_stride_bytes;
    tile.leads = row_tile == first_tile;
    tile.first_row = row_tile * args.shape.tile_rows;
    tile.rows = min(args.shape.tile_rows, problem.rows - tile.first_row);
    return tile;
  }
  const TileWork work(problem, args.shape.tile_rows, row_tile);
  tile.matrix = work.matrix;
  tile.pairs = work.pairs;
  tile.rows = work.rows;
  tile.expert = problem.groups.tiles[row_tile].expert;
  tile.leads = problem.groups.tiles[row_tile].first == 0;
  return tile;
}

// Tells the compiler that a warp takes the branches on `value` as a whole.
YOKE_DEVICE int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Calls f(weights) with the SlabWeights of one of the multiplying warps.
template <typename F>
YOKE_DEVICE void WithTileWeights(const LargeMArgs& args, const Tile& tile, F f) {
  const Matrix& matrix = args.parts[tile.part].matrix;
  const int64_t up_offset_bytes = args.problem.up_offset_bytes;
  const int first_row = (tile.first_column + Warp() * kWarpRows) >> (up_offset_bytes != 0 ? 1 : 0);
  const auto type = static_cast<WeightType>(Uniform(static_cast<int>(matrix.type)));
  WithFormat(type, [&]<typename Format>(Format) YOKE_INLINED {
    SlabWeights<Format> weights(tile.matrix, matrix, first_row, up_offset_bytes);
    weights.Request(tile.first_slab);
    f(weights);
  });
}

// The whole block calls this, and a barrier must follow.
YOKE_DEVICE void StageCodebooks() {
  StageCodebook<formats::IQ3_XXS>();
  StageCodebook<formats::IQ3_S>();
}

}  // namespace yoke::cuda

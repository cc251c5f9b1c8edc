#include "kernels/cuda/gemm/large_m_shape.h"

#include <algorithm>
#include <limits>

#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/gemm.h"

namespace yoke::cuda {
namespace {

// A typical card's, in clocks.
struct Costs {
  int multiprocessors;
  int slab;      // Dequantising one.
  int slab_row;  // Multiplying it by one row.
  int tile;      // Starting one.
  int tile_row;  // Writing one row of it.
};
constexpr Costs kHopper = {132, 1300, 10, 1500, 20};
constexpr Costs kGeForce = {82, 1200, 64, 4000, 30};
constexpr int kReductionClocks = 5000;  // Launching the kernel that adds the splits.

int64_t Clocks(const Costs& costs, const LargeMSize& size, LargeMShape shape) {
  const int64_t tiles =
      int64_t{size.column_blocks} * DivideUp(size.rows, shape.tile_rows) * shape.splits;
  const int64_t tile =
      DivideUp(size.slabs, shape.splits) * (costs.slab + costs.slab_row * shape.tile_rows) +
      costs.tile + costs.tile_row * shape.tile_rows;
  // The splits' sums are read again, at about the cost of writing them.
  const int64_t reduction =
      kReductionClocks + tiles * shape.tile_rows * 2 * costs.tile_row / costs.multiprocessors;
  return DivideUp(tiles, costs.multiprocessors) * tile + (shape.splits > 1 ? reduction : 0);
}

}  // namespace

LargeMShape ChooseLargeMShape(const DeviceTraits& traits, const LargeMSize& size) {
  const Costs& costs = traits.has_wgmma ? kHopper : kGeForce;
  LargeMShape best;
  int64_t best_clocks = std::numeric_limits<int64_t>::max();
  for (int splits = 1; splits <= std::clamp(size.most_splits, 1, size.slabs); ++splits) {
    for (int rows = kLargeMTileRows; rows > 0; rows -= kLargeMRowStep) {
      if (const int64_t clocks = Clocks(costs, size, {rows, splits}); clocks < best_clocks) {
        best = {rows, splits};
        best_clocks = clocks;
      }
    }
  }
  return best;
}

}  // namespace yoke::cuda

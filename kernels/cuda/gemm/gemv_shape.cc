#include "kernels/cuda/gemm/gemv_shape.h"

#include <algorithm>

#include "common/base/arithmetic.h"

namespace yoke::cuda {
namespace {

// Each of three planes is copied between multiples of 16 bytes.
constexpr int kCopySlackBytes = 3 * 32;
// 32 codes, a scale and three sums.
constexpr int kQuantisedGroupBytes = 48;
// For the kernels' static variables.
constexpr int kStaticBytes = 7 * 1024;
// For a block of a GEMV that takes several waves.
constexpr int kMostWaveBytes = 72 * 1024;

GemvShape ShapeWith(const GemvProblem& problem, int block_rows) {
  const int columns = problem.matrices.front().columns;
  GemvShape shape = {.block_rows = block_rows, .groups = columns / kGroupWeights};
  shape.spans = DivideUp(shape.groups, kTeamLanes);
  shape.branch_threads = kGemvThreads / kTeamLanes / problem.branches * kTeamLanes;
  while (kMostChunks * kTeamRows << shape.chunk_shift < block_rows) ++shape.chunk_shift;
  shape.quad_row_groups = block_rows == 1 ? 0 : shape.groups;
  shape.branch_partials = RoundUp(shape.spans, 4);
  shape.row_partials =
      problem.branches * shape.branch_partials | 4;  // Spreads rows over the banks.
  for (const Matrix& matrix : problem.matrices) {
    const int bytes = block_rows * static_cast<int>(WeightBytes(matrix.type, columns));
    shape.branch_bytes = std::max(shape.branch_bytes, RoundUp(bytes + kCopySlackBytes, 128));
  }

  shape.shared_bytes = problem.branches * shape.branch_bytes;
  const auto take = [&shape](int bytes) { return (shape.shared_bytes += bytes) - bytes; };
  const auto is_float = [](const Matrix& matrix) { return IsFloat(matrix.type); };
  if (std::ranges::any_of(problem.matrices, is_float)) {
    shape.floats = take(problem.inputs * columns * 4);
  }
  if (!std::ranges::all_of(problem.matrices, is_float)) {
    shape.codes = take(problem.inputs * shape.groups * kQuantisedGroupBytes);
  }
  shape.partials = take(block_rows * shape.row_partials * 4);
  return shape;
}

int CountBlocks(const GemvProblem& problem, int block_rows) {
  int blocks = 0;
  for (const Matrix& matrix :
       problem.matrices.first(problem.side_by_side ? problem.matrices.size() : 1)) {
    blocks += DivideUp(matrix.rows, block_rows);
  }
  return blocks * problem.copies;
}

int NextBlockRows(int rows) { return RoundUp(rows + 1, kTeamRows); }

// The shape with the fewest rows that leaves at most `blocks` blocks, or else the largest within
// `most_bytes`, but at least one row.
GemvShape GrowShape(const GemvProblem& problem, int blocks, int most_bytes) {
  GemvShape shape = ShapeWith(problem, 1);
  while (CountBlocks(problem, shape.block_rows) > blocks) {
    const GemvShape larger = ShapeWith(problem, NextBlockRows(shape.block_rows));
    if (larger.shared_bytes > most_bytes || larger.block_rows > kGemvThreads) break;
    shape = larger;
  }
  return shape;
}

}  // namespace

bool FitsEveryCard(std::span<const Matrix> matrices) {
  return ShapeWith({.matrices = matrices}, 1).shared_bytes <= kLeastSharedBytes - kStaticBytes;
}

// Every block repeats the work on the input, so blocks are as large as they can be while there is
// one for each multiprocessor, with room beside it for the next kernel's if the two overlap. Where
// that takes several waves, blocks are smaller, so that some load while others compute.
std::optional<GemvShape> ChooseGemvShape(const GemvProblem& problem, const DeviceTraits& traits) {
  const int room_bytes = traits.shared_bytes - kStaticBytes;
  if (ShapeWith(problem, 1).shared_bytes > room_bytes) return std::nullopt;
  const int blocks = traits.multiprocessors;
  const GemvShape one_wave =
      GrowShape(problem, blocks, traits.overlaps_kernels() ? room_bytes * 9 / 16 : room_bytes);
  if (CountBlocks(problem, one_wave.block_rows) <= blocks) return one_wave;
  const int half_bytes = traits.shared_bytes / 2 - kStaticBytes;
  if (problem.side_by_side && problem.copies > 1) {
    // Most of these blocks find their weights in the L2 cache, and so have no loading to hide.
    const GemvShape paired = GrowShape(problem, 2 * blocks, half_bytes);
    if (CountBlocks(problem, paired.block_rows) <= 2 * blocks) return paired;
  }
  const int quad_bytes = ShapeWith(problem, std::min(one_wave.block_rows, kTeamRows)).shared_bytes;
  const int wave_bytes = std::max(std::min(kMostWaveBytes, half_bytes), quad_bytes);
  const GemvShape largest = GrowShape(problem, blocks, wave_bytes);
  if (traits.overlaps_kernels()) return largest;
  // Nothing else would fill the last wave.
  return GrowShape(problem, RoundUp(CountBlocks(problem, largest.block_rows), 2 * blocks),
                   wave_bytes);
}

}  // namespace yoke::cuda

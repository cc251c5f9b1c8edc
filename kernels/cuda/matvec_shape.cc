#include "kernels/cuda/matvec_shape.h"

#include <algorithm>

#include "common/arithmetic.h"

namespace yoke::cuda {
namespace {

// Each of three planes is copied between multiples of 16 bytes.
constexpr int kCopySlackBytes = 3 * 32;
// 32 codes, a scale and three sums.
constexpr int kQuantisedGroupBytes = 48;
// For the kernels' static variables.
constexpr int kStaticBytes = 7 * 1024;

MatVecShape ShapeWith(const MatVecProblem& problem, int block_rows) {
  const int columns = problem.matrices.front().columns;
  MatVecShape shape = {.block_rows = block_rows, .groups = columns / kGroupWeights};
  shape.spans = DivideUp(shape.groups, kTeamLanes);
  shape.stream_threads = kMatVecThreads / kTeamLanes / problem.streams * kTeamLanes;
  while (kMostChunks * kTeamRows << shape.chunk_shift < block_rows) ++shape.chunk_shift;
  shape.quad_row_groups = block_rows == 1 ? 0 : shape.groups;
  shape.stream_partials = RoundUp(shape.spans, 4);
  shape.row_partials = problem.streams * shape.stream_partials | 4;  // Spreads rows over the banks.
  for (const Matrix& matrix : problem.matrices) {
    const int bytes = block_rows * static_cast<int>(WeightBytes(matrix.type, columns));
    shape.stream_bytes = std::max(shape.stream_bytes, RoundUp(bytes + kCopySlackBytes, 128));
  }

  shape.shared_bytes = problem.streams * shape.stream_bytes;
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

int CountBlocks(const MatVecProblem& problem, int block_rows) {
  int blocks = 0;
  for (const Matrix& matrix :
       problem.matrices.first(problem.side_by_side ? problem.matrices.size() : 1)) {
    blocks += DivideUp(matrix.rows, block_rows);
  }
  return blocks * problem.copies;
}

int NextBlockRows(int rows) { return RoundUp(rows + 1, kTeamRows); }

}  // namespace

// Every block repeats the work on the input, so blocks are as large as they can be while there is
// one for each multiprocessor. Yet two must fit side by side, so that one loads its weights while
// the other computes, be it of the same kernel or the one before.
std::optional<MatVecShape> ChooseMatVecShape(const MatVecProblem& problem,
                                             const DeviceTraits& traits) {
  MatVecShape shape = ShapeWith(problem, 1);
  if (shape.shared_bytes + kStaticBytes > traits.shared_bytes) return std::nullopt;
  const int most_bytes =
      std::min(traits.shared_bytes / 2 + Tune("MV_EXTRA", 16384), traits.shared_bytes) -
      kStaticBytes;
  const int blocks = traits.multiprocessors * Tune("MV_BLOCKS", 1);
  int most_rows = kMatVecThreads;
  while (CountBlocks(problem, shape.block_rows) > blocks) {
    const MatVecShape larger = ShapeWith(problem, NextBlockRows(shape.block_rows));
    if (larger.shared_bytes > most_bytes || larger.block_rows > most_rows) {
      while (shape.block_rows > kTeamRows && shape.shared_bytes > Tune("MV_WAVES_KB", 72) * 1024)
        shape = ShapeWith(problem, shape.block_rows - kTeamRows);
      break;
    }
    shape = larger;
  }
  return shape;
}

}  // namespace yoke::cuda

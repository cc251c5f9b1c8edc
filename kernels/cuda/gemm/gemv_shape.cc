#include "kernels/cuda/gemm/gemv_shape.h"

#include <algorithm>
#include <limits>

#include "common/base/arithmetic.h"

namespace yoke::cuda {
namespace {

constexpr int kWarpLanes = 32;
// Each of three planes is copied between multiples of 16 bytes.
constexpr int kCopySlackBytes = 3 * 32;
// 32 codes, a scale and three sums.
constexpr int kQuantisedGroupBytes = 48;
// For the kernels' static variables.
constexpr int kStaticBytes = 4 * 1024;
// A block takes as long to start as to read this many bytes of weights.
constexpr int64_t kStartBytes = int64_t{48} * 1024;

int RowBytes(const Matrix& matrix) {
  return static_cast<int>(WeightBytes(matrix.type, matrix.columns));
}

// The largest row of those that have the same number of rows in a block as `matrix`.
int GoverningRowBytes(const GemvProblem& problem, const Matrix& matrix) {
  return RowBytes(problem.side_by_side ? matrix : problem.matrices.front());
}

void AssignThreads(int branches, GemvShape& shape) {
  const auto last_branch_thread = [&] {
    return RoundUp((branches - 1) * shape.branch_threads, kWarpLanes);
  };
  shape.branch_threads = kGemvThreads / kTeamLanes / branches * kTeamLanes;
  while (last_branch_thread() + shape.branch_threads > kGemvThreads) {
    shape.branch_threads -= kTeamLanes;
  }
  shape.last_branch_thread = last_branch_thread();
  shape.step_sets = shape.branch_threads / kTeamLanes / shape.spans;
  shape.step_spans = shape.branch_threads / kTeamLanes % shape.spans;
}

// The rows that fit in `budget_bytes`: whole quads, and at least one.
int RowsWithin(const GemvProblem& problem, const Matrix& matrix, int64_t budget_bytes) {
  const int64_t quads = budget_bytes / GoverningRowBytes(problem, matrix) / kTeamRows;
  return kTeamRows *
         static_cast<int>(std::clamp<int64_t>(quads, 1, DivideUp(matrix.rows, kTeamRows)));
}

// A tile gets the rows that fit in `budget_bytes`, or one if that is 0, and a block gets one tile.
GemvShape ShapeWith(const GemvProblem& problem, int64_t budget_bytes, int stages = 1) {
  const std::span<const Matrix> matrices = problem.matrices;
  GemvShape shape = {.form = problem.inputs > 1 ? GemvForm::kManyInputs : GemvForm::kOneTile,
                     .stages = stages,
                     .inputs = problem.inputs,
                     .groups = matrices.front().columns / kGroupWeights};
  shape.spans = DivideUp(shape.groups, kTeamLanes);
  AssignThreads(problem.branches, shape);
  shape.quad_row_groups = budget_bytes == 0 ? 0 : shape.groups;
  shape.branch_partials = RoundUp(shape.spans, 4);
  // An odd number of quads spreads rows over the banks.
  shape.row_partials = problem.branches * shape.branch_partials | 4;

  int last_bytes = 0;
  for (int index = 0; const Matrix& matrix : matrices) {
    const int most_rows = kGemvThreads / problem.inputs / kTeamRows * kTeamRows;
    const int rows =
        budget_bytes == 0 ? 1 : std::min(RowsWithin(problem, matrix, budget_bytes), most_rows);
    const int bytes = RoundUp(rows * RowBytes(matrix) + kCopySlackBytes, 128);
    if (index == 0) shape.branch_bytes = bytes;
    last_bytes = problem.side_by_side ? std::max(last_bytes, bytes) : bytes;
    shape.block_rows[index] = shape.tile_rows[index] = rows;
    ++index;
  }
  const int most_rows = std::ranges::max(shape.tile_rows);
  while (kMostChunks * kTeamRows << shape.chunk_shift < most_rows) ++shape.chunk_shift;

  const auto take = [&shape](int bytes) { return (shape.shared_bytes += bytes) - bytes; };
  const auto is_float = [](const Matrix& matrix) { return IsFloat(matrix.type); };
  const auto is_iq3 = [](const Matrix& matrix) {
    return matrix.type == WeightType::kIQ3_XXS || matrix.type == WeightType::kIQ3_S;
  };
  if (std::ranges::any_of(matrices, is_iq3)) take(kCodebookBytes);
  shape.stage_bytes = (problem.branches - 1) * shape.branch_bytes + last_bytes;
  shape.weights = take(stages * shape.stage_bytes);
  if (std::ranges::any_of(matrices, is_float)) {
    shape.floats = take(problem.vectors * matrices.front().columns * 4);
  }
  if (!std::ranges::all_of(matrices, is_float)) {
    shape.codes = take(problem.vectors * shape.groups * kQuantisedGroupBytes);
  }
  shape.partials = take(most_rows * problem.inputs * shape.row_partials * 4);
  shape.squares = take(problem.inputs * shape.groups * 4);
  return shape;
}

// Those that have blocks of their own.
std::span<const Matrix> Parts(const GemvProblem& problem) {
  return problem.side_by_side ? problem.matrices : problem.matrices.first(1);
}

// A budget of 0 gives each block one row.
int CountBlocks(const GemvProblem& problem, int64_t budget_bytes) {
  int blocks = 0;
  for (const Matrix& matrix : Parts(problem)) {
    blocks +=
        DivideUp(matrix.rows, budget_bytes == 0 ? 1 : RowsWithin(problem, matrix, budget_bytes));
  }
  return blocks * problem.copies;
}

// The least larger budget that may give some matrix more rows.
int64_t NextBudget(const GemvProblem& problem, int64_t budget_bytes) {
  int64_t next = std::numeric_limits<int64_t>::max();
  for (const Matrix& matrix : Parts(problem)) {
    next = std::min(next, RoundUp(budget_bytes + 1, int64_t{kTeamRows} * RowBytes(matrix)));
  }
  return next;
}

// Every block repeats the work on the input, so there is one for each multiprocessor, unless a few
// waves of them share out the work much more evenly.
int64_t ChooseBlockBytes(const GemvProblem& problem, int multiprocessors) {
  constexpr int kTries = 3;
  int64_t all_bytes = 0;
  for (const Matrix& matrix : Parts(problem)) all_bytes += int64_t{matrix.rows} * RowBytes(matrix);
  const int least_waves =
      DivideUp(static_cast<int>(Parts(problem).size()) * problem.copies, multiprocessors);
  int64_t best_bytes = 0;
  int64_t best_cost = std::numeric_limits<int64_t>::max();
  for (int waves = least_waves; waves < least_waves + kTries; ++waves) {
    const int blocks = waves * multiprocessors;
    int64_t bytes =
        NextBudget(problem, std::max<int64_t>(all_bytes / (blocks / problem.copies) - 1, 0));
    while (CountBlocks(problem, bytes) > blocks) bytes = NextBudget(problem, bytes);
    if (const int64_t cost = waves * (kStartBytes + problem.branches * bytes); cost < best_cost) {
      best_bytes = bytes;
      best_cost = cost;
    }
  }
  return best_bytes;
}

// With the largest tiles of whole quads that fit in `room_bytes`, up to `block_bytes`.
std::optional<GemvShape> LargestTiles(const GemvProblem& problem, int64_t block_bytes, int stages,
                                      int room_bytes) {
  std::optional<GemvShape> shape;
  for (int64_t bytes = 1; bytes <= std::min<int64_t>(block_bytes, room_bytes);
       bytes = NextBudget(problem, bytes)) {
    const GemvShape larger = ShapeWith(problem, bytes, stages);
    if (larger.shared_bytes > room_bytes) break;
    shape = larger;
  }
  return shape;
}

// Of the heights from `most_rows` down to half of it, the one that leaves the fewest teams idle.
int ChooseTileRows(const GemvShape& shape, int block_rows, int most_rows) {
  if (most_rows >= block_rows || most_rows == 1) return most_rows;
  const int unit_rows = shape.inputs > 1 ? kTeamRows / 2 : kTeamRows;
  const auto rounds = [&](int rows) {  // Its barriers count as one.
    return rows == 0
               ? 0
               : 1 + DivideUp(rows / unit_rows * shape.spans, shape.branch_threads / kTeamLanes);
  };
  const auto cost = [&](int rows) {
    return block_rows / rows * rounds(rows) + rounds(block_rows % rows);
  };
  int best = most_rows;
  for (int rows = most_rows; 2 * rows > most_rows; rows -= kTeamRows) {
    if (cost(rows) <= cost(best)) best = rows;
  }
  return best;
}

}  // namespace

bool FitsEveryCard(std::span<const Matrix> matrices) {
  return ShapeWith({.matrices = matrices, .side_by_side = true}, 0).shared_bytes <=
         kLeastSharedBytes - kStaticBytes;
}

int ChooseGemvInputs(std::span<const Matrix> matrices, int rows) {
  constexpr int kMostInputBytes = 40 * 1024;
  for (int copies = DivideUp(rows, kMostGemvInputs);; ++copies) {
    const int inputs = DivideUp(rows, copies);
    const GemvShape shape = ShapeWith({matrices, true, 1, inputs, inputs}, 0);
    const int input_bytes = shape.partials - (shape.floats >= 0 ? shape.floats : shape.codes);
    if (inputs == 1 || (input_bytes <= kMostInputBytes &&
                        shape.shared_bytes <= kLeastSharedBytes - kStaticBytes)) {
      return inputs;
    }
  }
}

// Where kernels overlap, a block leaves room for one of the next kernel's if it can.
std::optional<GemvShape> ChooseGemvShape(const GemvProblem& problem, const DeviceTraits& traits) {
  const int all_bytes = traits.shared_bytes - kStaticBytes;
  const GemvShape single_rows = ShapeWith(problem, 0);
  if (single_rows.shared_bytes > all_bytes) return std::nullopt;
  if (CountBlocks(problem, 0) <= traits.multiprocessors) return single_rows;

  const int64_t block_bytes = ChooseBlockBytes(problem, traits.multiprocessors);
  const GemvShape whole = ShapeWith(problem, block_bytes);
  const bool overlaps = traits.overlaps_kernels() && problem.batch_rows == 1;
  if (whole.shared_bytes <= (overlaps ? all_bytes * 9 / 16 : all_bytes)) return whole;
  std::optional<GemvShape> tiled;
  if (traits.copies_asynchronously())
    tiled = LargestTiles(problem, block_bytes, kMostGemvStages, all_bytes);
  if (!tiled) tiled = LargestTiles(problem, block_bytes, 1, all_bytes);
  GemvShape shape = tiled.value_or(single_rows);
  if (shape.form == GemvForm::kOneTile) shape.form = GemvForm::kTiles;
  for (int i = 0; const Matrix& matrix : problem.matrices) {
    shape.block_rows[i] = RowsWithin(problem, matrix, block_bytes);
    shape.tile_rows[i] = ChooseTileRows(shape, shape.block_rows[i], shape.tile_rows[i]);
    ++i;
  }
  return shape;
}

}  // namespace yoke::cuda

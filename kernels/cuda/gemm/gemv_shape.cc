#include "kernels/cuda/gemm/gemv_shape.h"

#include <algorithm>
#include <limits>

#include "common/base/arithmetic.h"

namespace yoke::cuda {
//TUNE{
int Tune(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::atoi(value) : otherwise;
}
//TUNE}
namespace {

constexpr int kWarpLanes = 32;
// Each of three planes is copied between multiples of 16 bytes.
constexpr int kCopySlackBytes = 3 * 32;
// 32 codes, a scale and three sums.
constexpr int kQuantisedGroupBytes = 48;
// For the kernels' static variables.
constexpr int kStaticBytes = 4 * 1024;
// For a block of a GEMV that takes several waves.
constexpr int kMostWaveBytes = 72 * 1024;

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
}

// A block gets the rows that fit in `budget_bytes`: at least a quad, or one if the budget is 0.
GemvShape ShapeWith(const GemvProblem& problem, int budget_bytes) {
  const std::span<const Matrix> matrices = problem.matrices;
  GemvShape shape = {.inputs = problem.inputs, .groups = matrices.front().columns / kGroupWeights};
  shape.spans = DivideUp(shape.groups, kTeamLanes);
  AssignThreads(problem.branches, shape);
  shape.quad_row_groups = budget_bytes == 0 ? 0 : shape.groups;
  shape.branch_partials = RoundUp(shape.spans, 4);
  // An odd number of quads spreads rows over the banks.
  shape.row_partials = problem.branches * shape.branch_partials | 4;

  int last_bytes = 0;
  for (int index = 0; const Matrix& matrix : matrices) {
    const int most_quads = std::min(DivideUp(matrix.rows, kTeamRows),
                                    kGemvThreads / problem.inputs / kTeamRows);
    const int quads = budget_bytes / GoverningRowBytes(problem, matrix) / kTeamRows;
    const int rows = budget_bytes == 0 ? 1 : kTeamRows * std::clamp(quads, 1, most_quads);
    const int bytes = RoundUp(rows * RowBytes(matrix) + kCopySlackBytes, 128);
    if (index == 0) shape.branch_bytes = bytes;
    last_bytes = problem.side_by_side ? std::max(last_bytes, bytes) : bytes;
    shape.block_rows[index++] = rows;
  }
  const int most_rows = std::ranges::max(shape.block_rows);
  while (kMostChunks * kTeamRows << shape.chunk_shift < most_rows) ++shape.chunk_shift;

  const auto take = [&shape](int bytes) { return (shape.shared_bytes += bytes) - bytes; };
  const auto is_float = [](const Matrix& matrix) { return IsFloat(matrix.type); };
  const auto is_iq3 = [](const Matrix& matrix) {
    return matrix.type == WeightType::kIQ3_XXS || matrix.type == WeightType::kIQ3_S;
  };
  if (std::ranges::any_of(matrices, is_iq3)) take(kCodebookBytes);
  shape.weights = take((problem.branches - 1) * shape.branch_bytes + last_bytes);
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

int CountBlocks(const GemvProblem& problem, const GemvShape& shape) {
  int blocks = 0;
  for (size_t i = 0; i < (problem.side_by_side ? problem.matrices.size() : 1); ++i) {
    blocks += DivideUp(problem.matrices[i].rows, shape.block_rows[i]);
  }
  return blocks * problem.copies;
}

// The least larger budget that may give some matrix's blocks more rows.
int NextBudget(const GemvProblem& problem, int budget_bytes) {
  int next = std::numeric_limits<int>::max();
  for (const Matrix& matrix : problem.matrices) {
    next = std::min(next, RoundUp(budget_bytes + 1, kTeamRows * GoverningRowBytes(problem, matrix)));
  }
  return next;
}

// The shape with the fewest rows that leaves at most `blocks` blocks, or else the largest within
// `most_bytes`, but at least one row.
GemvShape GrowShape(const GemvProblem& problem, int blocks, int most_bytes) {
  GemvShape shape = ShapeWith(problem, 0);
  for (int budget_bytes = 0; CountBlocks(problem, shape) > blocks && budget_bytes < most_bytes;) {
    budget_bytes = NextBudget(problem, budget_bytes);
    const GemvShape larger = ShapeWith(problem, budget_bytes);
    if (larger.shared_bytes > most_bytes) break;
    shape = larger;
  }
  return shape;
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
    if (inputs == 1 || (input_bytes <= Tune("INB", kMostInputBytes) &&
                        shape.shared_bytes <= kLeastSharedBytes - kStaticBytes)) {
      return inputs;
    }
  }
}

// Every block repeats the work on the input, so blocks are as large as they can be while there is
// one for each multiprocessor, with room beside it for the next kernel's if the two overlap. Where
// that takes several waves, blocks are smaller, so that some load while others compute.
std::optional<GemvShape> ChooseGemvShape(const GemvProblem& problem, const DeviceTraits& traits) {
  const int room_bytes = traits.shared_bytes - kStaticBytes;
  if (ShapeWith(problem, 0).shared_bytes > room_bytes) return std::nullopt;
  const int blocks = traits.multiprocessors;
  const GemvShape one_wave =
      GrowShape(problem, blocks, traits.overlaps_kernels() ? room_bytes * Tune("ONE", 9) / 16 : room_bytes);
  if (CountBlocks(problem, one_wave) <= blocks) return one_wave;
  const int half_bytes = traits.shared_bytes / 2 - kStaticBytes;
  if (problem.side_by_side && problem.copies > 1) {
    // Most of these blocks find their weights in the L2 cache, and so have no loading to hide.
    const GemvShape paired = GrowShape(problem, 2 * blocks, half_bytes);
    if (CountBlocks(problem, paired) <= 2 * blocks) return paired;
  }
  const int quad_bytes = std::min(one_wave.shared_bytes, ShapeWith(problem, 1).shared_bytes);
  const int other_bytes = one_wave.shared_bytes - (one_wave.floats >= 0 ? one_wave.floats : one_wave.codes);
  const int wave_bytes = std::max(std::min(Tune("WAVE", kMostWaveBytes / 1024) * 1024 + (problem.inputs > 1 ? other_bytes : 0), half_bytes), quad_bytes);
  const GemvShape largest = GrowShape(problem, blocks, wave_bytes);
  if (traits.overlaps_kernels() && !Tune("FILL", 0)) return largest;
  // Nothing else would fill the last wave.
  return GrowShape(problem, RoundUp(CountBlocks(problem, largest), 2 * blocks), wave_bytes);
}

}  // namespace yoke::cuda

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
// The most that a block's sums of spans take, unless it has only kTeamRows rows.
constexpr int kPartialBytes = 24 * 1024;
constexpr int kLeastCodebookBytes = 8 * 1024;
// By a multiprocessor that streams its weights, while it stages its input.
constexpr int kPrefetchedBytes = 32 * 1024;
// A block takes as long to start as to read this many bytes of weights.
constexpr int64_t kStartBytes = int64_t{48} * 1024;

int RowBytes(const Matrix& matrix) {
  return static_cast<int>(WeightBytes(matrix.type, matrix.columns));
}

bool HasFloats(const Matrix& matrix) { return IsFloat(matrix.type); }

// The largest row of those that have the same number of rows in a block as `matrix`.
int GoverningRowBytes(const GemvProblem& problem, const Matrix& matrix) {
  return RowBytes(problem.side_by_side ? matrix : problem.matrices.front());
}

void AssignThreads(int branches, GemvShape& shape) {
  const auto last_branch_thread = [&] {
    return RoundUp((branches - 1) * shape.branch_threads, kWarpLanes);
  };
  shape.branch_threads = shape.threads / kTeamLanes / branches * kTeamLanes;
  while (last_branch_thread() + shape.branch_threads > shape.threads) {
    shape.branch_threads -= kTeamLanes;
  }
  shape.last_branch_thread = last_branch_thread();
  shape.step_sets = shape.branch_threads / kTeamLanes / shape.spans;
  shape.step_spans = shape.branch_threads / kTeamLanes % shape.spans;
}

// Without its rows and its shared memory.
GemvShape BareShape(const GemvProblem& problem) {
  GemvShape shape = {.inputs = problem.inputs,
                     .groups = problem.matrices.front().columns / kGroupWeights};
  shape.spans = DivideUp(shape.groups, kTeamLanes);
  shape.branch_partials = RoundUp(shape.spans, 4);
  // An odd number of quads spreads rows over the banks.
  shape.row_partials = problem.branches * shape.branch_partials | 4;
  return shape;
}

// The rows that fit in `budget_bytes`: whole quads, and at least one. A budget of 0 gives one row.
// A block has a thread for each of its results.
int RowsWithin(const GemvProblem& problem, const Matrix& matrix, int64_t budget_bytes) {
  if (budget_bytes == 0) return 1;
  const int results =
      std::min(kFewestGemvThreads, kPartialBytes / 4 / BareShape(problem).row_partials);
  const int64_t rows =
      std::min<int64_t>({budget_bytes / GoverningRowBytes(problem, matrix),
                         RoundUp(matrix.rows, kTeamRows), results / problem.inputs});
  return std::max(static_cast<int>(rows) / kTeamRows, 1) * kTeamRows;
}

struct Form {
  bool is_staged = true;
  int threads = kFewestGemvThreads;
  int codebook_bytes = kMostCodebookBytes;
};

GemvShape ShapeWith(const GemvProblem& problem, int64_t budget_bytes, Form form = {}) {
  const std::span<const Matrix> matrices = problem.matrices;
  GemvShape shape = BareShape(problem);
  shape.is_staged = form.is_staged;
  shape.threads = form.threads;
  AssignThreads(problem.branches, shape);
  shape.codebook_bytes = form.codebook_bytes;
  int last_bytes = 0;
  for (int index = 0; const Matrix& matrix : matrices) {
    const int rows = shape.block_rows[index] = RowsWithin(problem, matrix, budget_bytes);
    const int bytes = form.is_staged ? RoundUp(rows * RowBytes(matrix) + kCopySlackBytes, 128) : 0;
    if (index++ == 0) shape.branch_bytes = bytes;
    last_bytes = problem.side_by_side ? std::max(last_bytes, bytes) : bytes;
  }
  const int most_rows = std::ranges::max(shape.block_rows);
  while (kMostChunks * kTeamRows << shape.chunk_shift < most_rows) ++shape.chunk_shift;

  const auto take = [&shape](int bytes) { return (shape.shared_bytes += bytes) - bytes; };
  const auto take_codebook = [&](WeightType type) {
    return std::ranges::count(matrices, type, &Matrix::type) > 0 ? take(form.codebook_bytes) : -1;
  };
  shape.iq3_xxs_codebook = take_codebook(WeightType::kIQ3_XXS);
  shape.iq3_s_codebook = take_codebook(WeightType::kIQ3_S);
  shape.weights = take((problem.branches - 1) * shape.branch_bytes + last_bytes);
  if (std::ranges::any_of(matrices, HasFloats)) {
    shape.floats = take(problem.vectors * matrices.front().columns * 4);
  }
  if (!std::ranges::all_of(matrices, HasFloats)) {
    shape.codes = take(problem.vectors * shape.groups * kQuantisedGroupBytes);
  }
  shape.partials = take(most_rows * problem.inputs * shape.row_partials * 4);
  shape.squares = take(problem.inputs * shape.groups * 4);
  return shape;
}

GemvShape SingleRows(const GemvProblem& problem) {
  return ShapeWith(problem, 0, {.codebook_bytes = kLeastCodebookBytes});
}

// Those that have blocks of their own.
std::span<const Matrix> Parts(const GemvProblem& problem) {
  return problem.side_by_side ? problem.matrices : problem.matrices.first(1);
}

int CountBlocks(const GemvProblem& problem, int64_t budget_bytes) {
  int blocks = 0;
  for (const Matrix& matrix : Parts(problem)) {
    blocks += DivideUp(matrix.rows, RowsWithin(problem, matrix, budget_bytes));
  }
  return blocks * problem.copies;
}

int FewestBlocks(const GemvProblem& problem) {
  return CountBlocks(problem, std::numeric_limits<int64_t>::max());
}

// The least larger budget that may give some matrix more rows.
int64_t NextBudget(const GemvProblem& problem, int64_t budget_bytes) {
  int64_t next = std::numeric_limits<int64_t>::max();
  for (const Matrix& matrix : Parts(problem)) {
    next = std::min(next, RoundUp(budget_bytes + 1, int64_t{kTeamRows} * RowBytes(matrix)));
  }
  return next;
}

// Every block repeats the work on the input, so there is one wave of them, unless a few waves
// share out the work much more evenly.
int64_t ChooseBlockBytes(const GemvProblem& problem, int wave_blocks) {
  constexpr int kTries = 3;
  int64_t all_bytes = 0;
  for (const Matrix& matrix : Parts(problem)) all_bytes += int64_t{matrix.rows} * RowBytes(matrix);
  const int least_waves = DivideUp(FewestBlocks(problem), wave_blocks);
  int64_t best_bytes = 0;
  int64_t best_cost = std::numeric_limits<int64_t>::max();
  for (int waves = least_waves; waves < least_waves + kTries; ++waves) {
    const int blocks = waves * wave_blocks;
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

bool StartsEarly(const GemvProblem& problem, const DeviceTraits& traits) {
  return traits.overlaps_kernels() && !problem.follows_router;
}

// It takes all of a multiprocessor's threads to hide the latency of their loads. They make two
// blocks where one can then start while another still runs: of the previous kernel, or wave.
GemvShape StreamedShape(const GemvProblem& problem, const DeviceTraits& traits) {
  const bool is_one_wave = FewestBlocks(problem) <= traits.multiprocessors;
  const int resident = is_one_wave && !traits.overlaps_kernels() ? 1 : 2;
  int64_t block_bytes = ChooseBlockBytes(problem, resident * traits.multiprocessors);
  Form form = {.is_staged = false, .threads = kMostGemvThreads / resident};
  GemvShape shape = ShapeWith(problem, block_bytes, form);
  while (resident * (shape.shared_bytes + kStaticBytes) > traits.shared_bytes &&
         form.codebook_bytes > kLeastCodebookBytes) {
    form.codebook_bytes /= 2;
    shape = ShapeWith(problem, block_bytes, form);
  }
  while (shape.shared_bytes + kStaticBytes > traits.shared_bytes && block_bytes > 0) {
    shape = ShapeWith(problem, block_bytes /= 2, form);
  }
  const int early_bytes = kPrefetchedBytes * (StartsEarly(problem, traits) ? 3 : 1);
  for (int index = 0; const Matrix& matrix : problem.matrices) {
    shape.early_rows[index++] =
        DivideUp(early_bytes, resident * problem.branches * RowBytes(matrix));
  }
  return shape;
}

}  // namespace

bool FitsEveryCard(std::span<const Matrix> matrices) {
  return SingleRows({.matrices = matrices, .side_by_side = true}).shared_bytes <=
         kLeastSharedBytes - kStaticBytes;
}

int ChooseGemvInputs(std::span<const Matrix> matrices, int rows) {
  constexpr int kMostInputBytes = 40 * 1024;
  for (int copies = DivideUp(rows, kMostGemvInputs);; ++copies) {
    const int inputs = DivideUp(rows, copies);
    const GemvShape shape = SingleRows({matrices, true, 1, inputs, inputs});
    const int input_bytes = shape.partials - (shape.floats >= 0 ? shape.floats : shape.codes);
    if (inputs == 1 || (input_bytes <= kMostInputBytes &&
                        shape.shared_bytes <= kLeastSharedBytes - kStaticBytes)) {
      return inputs;
    }
  }
}

// Staging pays where it can be done while the previous kernel runs, and for floats, whose loop has
// few loads in flight.
std::optional<GemvShape> ChooseGemvShape(const GemvProblem& problem, const DeviceTraits& traits) {
  const int all_bytes = traits.shared_bytes - kStaticBytes;
  const GemvShape single_rows = SingleRows(problem);
  if (single_rows.shared_bytes <= all_bytes && CountBlocks(problem, 0) <= traits.multiprocessors) {
    return single_rows;
  }
  const bool overlaps = StartsEarly(problem, traits) && problem.batch_rows == 1;
  if (overlaps || std::ranges::any_of(problem.matrices, HasFloats)) {
    const GemvShape staged = ShapeWith(problem, ChooseBlockBytes(problem, traits.multiprocessors));
    // It leaves room for a block of the next kernel.
    if (staged.shared_bytes <= (overlaps ? all_bytes * 9 / 16 : all_bytes)) return staged;
  }
  const GemvShape streamed = StreamedShape(problem, traits);
  return streamed.shared_bytes <= all_bytes ? std::optional(streamed) : std::nullopt;
}

}  // namespace yoke::cuda

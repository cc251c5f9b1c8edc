// Divides a GEMV among blocks, and lays out a block's shared memory.
#pragma once

#include <optional>
#include <span>

#include "kernels/cuda/device_traits.h"
#include "kernels/operands.h"

namespace yoke::cuda {

// Of a block, which has this many or half as many.
inline constexpr int kMostGemvThreads = 1024;
inline constexpr int kFewestGemvThreads = kMostGemvThreads / 2;
// A team of this many lanes multiplies a span of as many groups, in up to kTeamRows rows at once.
inline constexpr int kTeamLanes = 8;
inline constexpr int kTeamRows = 4;
// Staged rows arrive in at most this many chunks.
inline constexpr int kMostChunks = 4;
inline constexpr int kMaxGemvMatrices = 6;  // Of one launch.
inline constexpr int kMostGemvInputs = 8;   // That a block multiplies its weights by.
// An IQ3 codebook with its copies: see shared_codebook.cuh.
inline constexpr int kMostCodebookBytes = 32 * 1024;

// A block computes the same rows of `branches` matrices: one for a projection, gate and up for a
// gated one, and the down projections of all of a row's experts.
struct GemvProblem {
  // Only their types and sizes count. All have one width. If they do not stand side by side, the
  // last is the last branch's, and the first is that of the others.
  std::span<const Matrix> matrices;
  bool side_by_side = false;  // Each of `matrices` has blocks of its own.
  int branches = 1;
  int vectors = 1;  // That a block reads: one for each branch, or else one for each of its inputs.
  int inputs = 1;
  int copies = 1;  // How many times the whole problem occurs in the grid.
  int batch_rows = 1;
  bool follows_router = false;  // So that no weight can be requested early.
};

struct GemvShape {
  bool is_staged = false;  // Whether the weights pass through shared memory: see block_rows.cuh.
  int threads = 0;
  // For each matrix. Either all blocks have one row, or all have a multiple of kTeamRows.
  int block_rows[kMaxGemvMatrices] = {};
  int early_rows[kMaxGemvMatrices] = {};  // Of those, if they are not staged: to prefetch.
  int inputs = 1;
  int groups = 0;  // In a row.
  int spans = 0;   // In a row.
  int branch_threads = 0;
  int last_branch_thread = 0;  // The last branch starts a warp, since its type may differ.
  int step_sets = 0;           // From one of a team's spans to its next: so many sets of rows,
  int step_spans = 0;          // and so many spans.
  int chunk_shift = 0;         // A chunk has kTeamRows << chunk_shift rows.
  int branch_partials = 0;     // Sums of spans: room for those of one branch's row,
  int row_partials = 0;        // and of all branches'.

  // Offsets in shared memory.
  int iq3_xxs_codebook = -1;
  int iq3_s_codebook = -1;
  int codebook_bytes = 0;  // Of each.
  int weights = 0;         // Branch after branch.
  int branch_bytes = 0;
  int codes = -1;   // The input in 8 bits, if a matrix is quantised.
  int floats = -1;  // The input as floats, if a matrix is not.
  int partials = 0;
  int squares = 0;  // Of each group of the inputs.
  int shared_bytes = 0;

  // Each kernel is compiled for each form.
  int form() const { return (is_staged ? 1 : 0) + (inputs > 1 ? 2 : 0); }
};

// Whether one row of each of `matrices` fits in the shared memory of every card.
bool FitsEveryCard(std::span<const Matrix> matrices);

// How many of a batch's `rows` a block takes.
int ChooseGemvInputs(std::span<const Matrix> matrices, int rows);

// Empty if the inputs do not fit in shared memory, whatever the `copies` and `batch_rows`.
std::optional<GemvShape> ChooseGemvShape(const GemvProblem& problem, const DeviceTraits& traits);

}  // namespace yoke::cuda

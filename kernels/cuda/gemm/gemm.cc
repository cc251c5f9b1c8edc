#include "kernels/cuda/gemm/gemm.h"

#include <algorithm>

#include "common/base/arithmetic.h"

namespace yoke::cuda {
namespace {

constexpr int kMostSmallMRows = 2 * kSmallMTileRows;

bool IsLargeM(const GemmProblem& problem) {
  return problem.slots != nullptr ? problem.groups.tile_rows == kLargeMTileRows
                                  : problem.rows > kMostSmallMRows;
}

// The most that any routing can give.
int MostTiles(const PairsByExpert& groups) {
  const int pairs = groups.rows * groups.experts_per_row;
  const int used = std::min(groups.experts, pairs);
  return std::min(used * DivideUp(groups.rows, groups.tile_rows),
                  used + (pairs - used) / groups.tile_rows);
}

bool CanFuse(const GemmProblem& gate, const GemmProblem& up) {
  const auto is_plain = [](const GemmProblem& problem) {
    return problem.out.biases == nullptr && problem.scales == nullptr && problem.matrix.scale == 1;
  };
  return IsLargeM(gate) && gate.matrix.type == up.matrix.type && is_plain(gate) && is_plain(up);
}

}  // namespace

int ChooseExpertTileRows(int pairs, int experts) {
  return pairs <= kSmallMTileRows * experts ? kSmallMTileRows : kLargeMTileRows;
}

void LaunchGemm(Launcher& launcher, const GemmProblem& problem) {
  if (problem.slots != nullptr) {
    const auto launch = IsLargeM(problem) ? LaunchGroupedLargeMGemm : LaunchSmallMGemm;
    launch(launcher, problem, MostTiles(problem.groups));
  } else if (IsLargeM(problem)) {
    LaunchLargeMGemm(launcher, problem, {&problem.matrix, 1});
  } else {
    LaunchSmallMGemm(launcher, problem, DivideUp(problem.rows, kSmallMTileRows));
  }
}

void LaunchGemms(Launcher& launcher, GemmProblem problem, std::span<const Matrix> matrices) {
  const size_t most = IsLargeM(problem) ? kMostLargeMMatrices : 1;
  while (!matrices.empty()) {
    const std::span<const Matrix> first = matrices.first(std::min(most, matrices.size()));
    problem.matrix = first[0];
    first.size() > 1 ? LaunchLargeMGemm(launcher, problem, first) : LaunchGemm(launcher, problem);
    for (const Matrix& matrix : first) {
      problem.out.data = static_cast<float*>(problem.out.data) + matrix.rows;
    }
    problem.shares_input = true;
    matrices = matrices.subspan(first.size());
  }
}

// Unlike matrices take two passes, so that no kernel is compiled for a pair of formats.
void LaunchGateUp(Launcher& launcher, GemmProblem gate, GemmProblem up,
                  const SwiGluForm& activation, void* out) {
  for (GemmOutput* output : {&gate.out, &up.out}) {
    output->data = out;
    output->row_stride = gate.matrix.rows;
    output->activation = activation;
  }
  const int64_t distance =
      up.matrix.data - gate.matrix.data + up.slot_offset_bytes - gate.slot_offset_bytes;
  if (CanFuse(gate, up) && distance != 0) {
    gate.out.epilogue = Epilogue::kGateUp;
    gate.up_offset_bytes = distance;
    return LaunchGemm(launcher, gate);
  }
  gate.out.epilogue = Epilogue::kHalves;
  up.out.epilogue = Epilogue::kGate;
  up.shares_input = true;
  LaunchGemm(launcher, gate);
  LaunchGemm(launcher, up);
}

}  // namespace yoke::cuda

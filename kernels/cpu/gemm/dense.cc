// The dense GEMMs.
#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/gemm/tiling.h"

namespace yoke::cpu {
namespace {

bool IsQuantised(const Matrix& matrix) { return !IsFloat(matrix.type); }

}  // namespace

void CpuOps::NormGemm(int rows, const Normed& input, std::span<const Matrix> matrices, Rows out) {
  const Activations normed = Prepare(work_, rows, input, work_.At<float>(work_.layout.normed),
                                     std::any_of(matrices.begin(), matrices.end(), IsQuantised));
  MultiplyAll(work_, rows, normed, matrices, out);
}

void CpuOps::Gemm(int rows, const Operand& input, const Matrix& matrix, const Sum& sum) {
  const Activations prepared = Prepare(work_, rows, RowsOf(input), IsQuantised(matrix));
  ForEachOutputTile(work_, rows, matrix.rows, [&](const OutputTile& tile, int thread) {
    alignas(64) Results results;
    GemmTile(work_, thread, OnHost(matrix), prepared, tile, results);
    for (int i = 0; i < tile.rows; ++i) {
      float* out = RowOf(sum.rows, tile.input_rows[i]) + tile.first_output;
      for (int j = 0; j < tile.outputs; ++j) {
        out[j] = (sum.keep ? out[j] : 0) + sum.scale * matrix.scale * results[i][j];
      }
    }
  });
}

void CpuOps::BatchedGemm(int rows, const Operand& first, std::span<const Matrix> matrices,
                         Rows out) {
  for (Rows input = RowsOf(first); const Matrix& matrix : matrices) {
    Gemm(rows, {input.data, input.width}, matrix, {out, false});
    input.data = RowOf(input, rows);
    out.data += matrix.rows;
  }
}

Operand CpuOps::GateUpGemm(int rows, const Normed& input, const Matrix& gate, const Matrix& up,
                           const SwiGluForm& activation) {
  YOKE_CHECK(gate.rows <= work_.limits.dense_width && gate.rows % kGroupWeights == 0);
  const Activations normed = Prepare(work_, rows, input, work_.At<float>(work_.layout.normed),
                                     IsQuantised(gate) || IsQuantised(up));
  const Rows out = {work_.At<float>(work_.layout.gated), gate.rows};
  ForEachOutputTile(work_, rows, gate.rows, [&](const OutputTile& tile, int thread) {
    GateUpTile(work_, thread, OnHost(gate), OnHost(up),
               {activation, {.scales = &gate.scale}, {.scales = &up.scale}}, normed, tile, out,
               tile.input_rows[0]);
  });
  return {out.data, out.width};
}

}  // namespace yoke::cpu

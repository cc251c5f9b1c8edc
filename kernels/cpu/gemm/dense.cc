// The ops that multiply every row by the same matrices.
#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/patch.h"

namespace yoke::cpu {
namespace {

bool IsQuantised(const Matrix& matrix) { return !IsFloat(matrix.type); }

}  // namespace

void CpuOps::Project(int rows, const Normed& input, std::span<const Matrix> matrices, Rows out) {
  const Activations normed = Prepare(work_, rows, input, work_.At<float>(work_.layout.normed),
                                     std::any_of(matrices.begin(), matrices.end(), IsQuantised));
  MultiplyAll(work_, rows, normed, matrices, out);
}

void CpuOps::ProjectInto(int rows, const Operand& input, const Matrix& matrix, const Sum& sum) {
  const Activations prepared = Prepare(work_, rows, RowsOf(input), IsQuantised(matrix));
  ForEachPatch(work_, rows, matrix.rows, [&](const Patch& patch, int thread) {
    alignas(64) Results results;
    MultiplyPatch(work_, thread, OnHost(matrix), prepared, patch, results);
    for (int i = 0; i < patch.rows; ++i) {
      float* out = RowOf(sum.rows, patch.input_rows[i]) + patch.first_output;
      for (int j = 0; j < patch.outputs; ++j) {
        out[j] = (sum.keep ? out[j] : 0) + sum.scale * results[i][j];
      }
    }
  });
}

void CpuOps::ProjectEach(int rows, const Operand& first, std::span<const Matrix> matrices,
                         Rows out) {
  for (Rows input = RowsOf(first); const Matrix& matrix : matrices) {
    ProjectInto(rows, {input.data, input.width}, matrix, {out, false});
    input.data = RowOf(input, rows);
    out.data += matrix.rows;
  }
}

Operand CpuOps::GatedUp(int rows, const Normed& input, const Matrix& gate, const Matrix& up,
                        float limit) {
  YOKE_CHECK(gate.rows <= work_.limits.dense_width && gate.rows % kGroupWeights == 0);
  const Activations normed = Prepare(work_, rows, input, work_.At<float>(work_.layout.normed),
                                     IsQuantised(gate) || IsQuantised(up));
  const Rows out = {work_.At<float>(work_.layout.gated), gate.rows};
  ForEachPatch(work_, rows, gate.rows, [&](const Patch& patch, int thread) {
    GatePatch(work_, thread, OnHost(gate), OnHost(up), {{limit}}, normed, patch, out,
              patch.input_rows[0]);
  });
  return {out.data, out.width};
}

}  // namespace yoke::cpu

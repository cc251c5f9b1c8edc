#include "kernels/cpu/patch.h"

namespace yoke::cpu {
namespace {

int64_t SpansInRow(Rows rows) { return DivideUp(rows.width, kSpanWeights); }

}  // namespace

Activations Prepare(const Workspace& work, int rows, Rows input, bool quantise) {
  auto* spans = work.At<InputSpan>(work.layout.quantised);
  work.ForEachRow(quantise ? rows : 0, [&](int row) {
    work.kernels.quantise(RowOf(input, row), input.width, spans + row * SpansInRow(input));
  });
  return {input, spans};
}

Activations Prepare(const Workspace& work, int rows, const Normed& input, float* normed,
                    bool quantise) {
  YOKE_CHECK(rows <= work.limits.rows &&
             input.rows.width <= std::max(work.limits.hidden, work.limits.normed_width));
  if (!input.divides) return Prepare(work, rows, input.rows, quantise);
  const Rows out = {normed, input.rows.width};
  auto* spans = work.At<InputSpan>(work.layout.quantised);
  work.ForEachRow(rows, [&](int row) {
    float* values = RowOf(out, row);
    work.kernels.rms_norm(RowOf(input.rows, row), input.weights, input.epsilon, out.width, values);
    if (quantise) work.kernels.quantise(values, out.width, spans + row * SpansInRow(out));
  });
  return {out, spans};
}

int PatchOutputs(const Workspace& work, int64_t outputs) {
  constexpr int64_t kTasksPerThread = 16;
  constexpr int kFewest = 16;  // One cache line of results.
  int width = kMaxProductOutputs;
  while (width > kFewest && outputs < kTasksPerThread * width * work.pool->threads()) width /= 2;
  return width;
}

void MultiplyPatch(const Workspace& work, int thread, const HostMatrix& matrix,
                   const Activations& input, const Patch& patch, Results& results) {
  const bool is_float = IsFloat(matrix.type);
  const void* inputs[kMaxProductRows];
  for (int i = 0; i < patch.rows; ++i) {
    const int row = patch.input_rows[i];
    inputs[i] = is_float ? static_cast<const void*>(RowOf(input.floats, row))
                         : input.spans + row * SpansInRow(input.floats);
  }
  const Multiply multiply =
      is_float ? work.kernels.multiply_floats : work.kernels.multiply_quantised;
  multiply({.matrix = matrix,
            .first_output = patch.first_output,
            .outputs = patch.outputs,
            .rows = patch.rows,
            .inputs = inputs,
            .results = results,
            .tile = work.At<void>(work.layout.tiles + thread * work.layout.tile_bytes)});
}

void AddBias(const ExpertPart& part, int expert, const Patch& patch, Results& results) {
  if (part.biases == nullptr) return;
  const float* bias = part.biases + int64_t{expert} * part.bias_stride + patch.first_output;
  for (int i = 0; i < patch.rows; ++i) {
    for (int j = 0; j < patch.outputs; ++j) results[i][j] += bias[j];
  }
}

void GatePatch(const Workspace& work, int thread, const HostMatrix& gate, const HostMatrix& up,
               const Gating& gating, const Activations& input, const Patch& patch, Rows out,
               int first_out_row) {
  alignas(64) Results gates;
  alignas(64) Results ups;
  MultiplyPatch(work, thread, gate, input, patch, gates);
  MultiplyPatch(work, thread, up, input, patch, ups);
  AddBias(gating.gate, gating.expert, patch, gates);
  AddBias(gating.up, gating.expert, patch, ups);
  const auto [limit, alpha, up_offset] = gating.form;
  const bool is_plain = limit == kNoLimit && alpha == 1 && up_offset == 0;
  for (int i = 0; i < patch.rows; ++i) {
    // g * sigmoid(alpha * g) is SiLU(alpha * g) / alpha.
    for (int j = 0; !is_plain && j < patch.outputs; ++j) {
      gates[i][j] = alpha * std::min(gates[i][j], limit);
      ups[i][j] = (std::clamp(ups[i][j], -limit, limit) + up_offset) / alpha;
    }
    work.kernels.gate(gates[i], ups[i], patch.outputs,
                      RowOf(out, first_out_row + i) + patch.first_output);
  }
}

void MultiplyAll(const Workspace& work, int rows, const Activations& input,
                 std::span<const Matrix> matrices, Rows out) {
  int outputs = 0;
  for (const Matrix& matrix : matrices) outputs += matrix.rows;
  ForEachPatch(work, rows, outputs, [&](Patch& patch, int thread) {
    const int first = patch.first_output;
    const int end = first + patch.outputs;
    int start = 0;  // Of the matrix, among all outputs. A patch may straddle several.
    for (const Matrix& matrix : matrices) {
      patch.first_output = std::max(first - start, 0);
      patch.outputs = std::min(end - start, matrix.rows) - patch.first_output;
      if (patch.outputs > 0) {
        alignas(64) Results results;
        MultiplyPatch(work, thread, OnHost(matrix), input, patch, results);
        for (int i = 0; i < patch.rows; ++i) {
          std::copy_n(results[i], patch.outputs,
                      RowOf(out, patch.input_rows[i]) + start + patch.first_output);
        }
      }
      start += matrix.rows;
    }
  });
}

}  // namespace yoke::cpu

#include "kernels/cpu/gemm/tiling.h"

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

int ChooseTileWidth(const Workspace& work, int64_t outputs) {
  constexpr int64_t kTasksPerThread = 16;
  constexpr int kFewest = 16;  // One cache line of results.
  int width = kMaxTaskOutputs;
  while (width > kFewest && outputs < kTasksPerThread * width * work.pool->threads()) width /= 2;
  return width;
}

void GemmTile(const Workspace& work, int thread, const HostMatrix& matrix, const Activations& input,
              const OutputTile& tile, Results& results) {
  const bool is_float = IsFloat(matrix.type);
  const void* inputs[kMaxTaskRows];
  for (int i = 0; i < tile.rows; ++i) {
    const int row = tile.input_rows[i];
    inputs[i] = is_float ? static_cast<const void*>(RowOf(input.floats, row))
                         : input.spans + row * SpansInRow(input.floats);
  }
  const Multiply multiply =
      is_float ? work.kernels.multiply_floats : work.kernels.multiply_quantised;
  multiply({.matrix = matrix,
            .first_output = tile.first_output,
            .outputs = tile.outputs,
            .rows = tile.rows,
            .inputs = inputs,
            .results = results,
            .weight_tile = work.At<void>(work.layout.tiles + thread * work.layout.tile_bytes)});
}

void ScaleAndBias(const ExpertPart& part, int expert, const OutputTile& tile, Results& results) {
  for (int i = 0; part.scales != nullptr && i < tile.rows; ++i) {
    for (int j = 0; j < tile.outputs; ++j) results[i][j] *= part.scales[expert];
  }
  if (part.biases == nullptr) return;
  const float* bias = part.biases + int64_t{expert} * part.bias_stride + tile.first_output;
  for (int i = 0; i < tile.rows; ++i) {
    for (int j = 0; j < tile.outputs; ++j) results[i][j] += bias[j];
  }
}

void GateUpTile(const Workspace& work, int thread, const HostMatrix& gate, const HostMatrix& up,
                const Gating& gating, const Activations& input, const OutputTile& tile, Rows out,
                int first_out_row) {
  alignas(64) Results gates;
  alignas(64) Results ups;
  GemmTile(work, thread, gate, input, tile, gates);
  GemmTile(work, thread, up, input, tile, ups);
  ScaleAndBias(gating.gate, gating.expert, tile, gates);
  ScaleAndBias(gating.up, gating.expert, tile, ups);
  const auto [limit, alpha, up_offset, cubic] = gating.form;
  const bool is_plain = limit == kNoLimit && alpha == 1 && up_offset == 0 && cubic == 0;
  for (int i = 0; i < tile.rows; ++i) {
    // g * sigmoid(slope * g) is SiLU(slope * g) / slope.
    for (int j = 0; !is_plain && j < tile.outputs; ++j) {
      const float limited = std::min(gates[i][j], limit);
      const float slope = alpha + cubic * limited * limited;
      gates[i][j] = slope * limited;
      ups[i][j] = (std::clamp(ups[i][j], -limit, limit) + up_offset) / slope;
    }
    work.kernels.gate(gates[i], ups[i], tile.outputs,
                      RowOf(out, first_out_row + i) + tile.first_output);
  }
}

void MultiplyAll(const Workspace& work, int rows, const Activations& input,
                 std::span<const Matrix> matrices, Rows out) {
  int outputs = 0;
  for (const Matrix& matrix : matrices) outputs += matrix.rows;
  ForEachOutputTile(work, rows, outputs, [&](OutputTile& tile, int thread) {
    const int first = tile.first_output;
    const int end = first + tile.outputs;
    int start = 0;  // Of the matrix, among all outputs. A tile may straddle several.
    for (const Matrix& matrix : matrices) {
      tile.first_output = std::max(first - start, 0);
      tile.outputs = std::min(end - start, matrix.rows) - tile.first_output;
      if (tile.outputs > 0) {
        alignas(64) Results results;
        GemmTile(work, thread, OnHost(matrix), input, tile, results);
        for (int i = 0; i < tile.rows; ++i) {
          float* row = RowOf(out, tile.input_rows[i]) + start + tile.first_output;
          for (int j = 0; j < tile.outputs; ++j) row[j] = matrix.scale * results[i][j];
        }
      }
      start += matrix.rows;
    }
  });
}

}  // namespace yoke::cpu

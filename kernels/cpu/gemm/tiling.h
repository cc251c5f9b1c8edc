// The steps that dense and grouped GEMMs share: quantising the input, cutting the output into
// tiles, and computing one tile.
#pragma once

#include "kernels/cpu/cpu_ops.h"

namespace yoke::cpu {

inline HostMatrix OnHost(const Matrix& matrix) {
  return {matrix.data, WeightBytes(matrix.type, matrix.columns), matrix.type, matrix.rows,
          matrix.columns};
}

// The input of a GEMM, in the forms that float and quantised matrices take.
struct Activations {
  Rows floats;
  const InputSpan* spans = nullptr;  // Valid until the next Prepare.
};

// Both make spans only if `quantise` is set. The second first norms the rows, into `normed`.
Activations Prepare(const Workspace& work, int rows, Rows input, bool quantise);
Activations Prepare(const Workspace& work, int rows, const Normed& input, float* normed,
                    bool quantise);

// The rows and outputs of a GEMM that one task computes.
struct OutputTile {
  int rows = 0;
  int input_rows[kMaxTaskRows];
  int first_output = 0;
  int outputs = 0;
};

// The outputs to give a tile when they total `outputs`: as many as leave each thread several tasks.
int ChooseTileWidth(const Workspace& work, int64_t outputs);

void GemmTile(const Workspace& work, int thread, const HostMatrix& matrix, const Activations& input,
              const OutputTile& tile, Results& results);

// Applies the expert's scale and then its bias, if the part has those.
void ScaleAndBias(const ExpertPart& part, int expert, const OutputTile& tile, Results& results);

// The epilogue of the gate and up GEMMs of one dense block, or of one expert.
struct Gating {
  SwiGluForm form;
  ExpertPart gate, up;  // For their scales and biases.
  int expert = 0;
};

// Writes what Ops::GateUpGemm gives to the tile's columns, from row `first_out_row` on.
void GateUpTile(const Workspace& work, int thread, const HostMatrix& gate, const HostMatrix& up,
                const Gating& gating, const Activations& input, const OutputTile& tile, Rows out,
                int first_out_row);

// Multiplies by each matrix, and writes the results side by side.
void MultiplyAll(const Workspace& work, int rows, const Activations& input,
                 std::span<const Matrix> matrices, Rows out);

// Calls visit(tile, thread) for tiles that cover `rows` by `outputs`. Neighbouring tasks share
// their rows, so a thread keeps those in its cache while the weights stream past.
template <class Visit>
void ForEachOutputTile(const Workspace& work, int rows, int outputs, const Visit& visit) {
  const int bands = DivideUp(rows, kMaxTaskRows);
  const int width = ChooseTileWidth(work, int64_t{outputs} * bands);
  const int across = DivideUp(outputs, width);
  work.pool->Run(bands * across, [&](int task, int thread) {
    OutputTile tile;
    const int first_row = task / across * kMaxTaskRows;
    tile.rows = std::min(kMaxTaskRows, rows - first_row);
    for (int i = 0; i < tile.rows; ++i) tile.input_rows[i] = first_row + i;
    tile.first_output = task % across * width;
    tile.outputs = std::min(width, outputs - tile.first_output);
    visit(tile, thread);
  });
}

}  // namespace yoke::cpu

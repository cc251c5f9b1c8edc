// The steps that dense and expert products share: preparing the input, cutting the result into
// patches, and computing one patch.
#pragma once

#include "kernels/cpu/cpu_ops.h"

namespace yoke::cpu {

inline HostMatrix OnHost(const Matrix& matrix) {
  return {matrix.data, WeightBytes(matrix.type, matrix.columns), matrix.type, matrix.rows,
          matrix.columns};
}

// The input of products, in the forms that float and quantised matrices take.
struct Activations {
  Rows floats;
  const InputSpan* spans = nullptr;  // Valid until the next Prepare.
};

// Both make spans only if `quantise` is set. The second first norms the rows, into `normed`.
Activations Prepare(const Workspace& work, int rows, Rows input, bool quantise);
Activations Prepare(const Workspace& work, int rows, const Normed& input, float* normed,
                    bool quantise);

// The rows and outputs of a product that one task computes.
struct Patch {
  int rows = 0;
  int input_rows[kMaxProductRows];
  int first_output = 0;
  int outputs = 0;
};

// The outputs to give a patch when they total `outputs`: as many as leave each thread several
// tasks.
int PatchOutputs(const Workspace& work, int64_t outputs);

void MultiplyPatch(const Workspace& work, int thread, const HostMatrix& matrix,
                   const Activations& input, const Patch& patch, Results& results);

// Adds the expert's bias, if the part has any.
void AddBias(const ExpertPart& part, int expert, const Patch& patch, Results& results);

// What follows the products of one dense block, or of one expert.
struct Gating {
  SwiGluForm form;
  ExpertPart gate, up;  // For their biases.
  int expert = 0;
};

// Writes what Ops::GatedUp gives to the patch's columns, from row `first_out_row` on.
void GatePatch(const Workspace& work, int thread, const HostMatrix& gate, const HostMatrix& up,
               const Gating& gating, const Activations& input, const Patch& patch, Rows out,
               int first_out_row);

// Writes the products of the matrices side by side.
void MultiplyAll(const Workspace& work, int rows, const Activations& input,
                 std::span<const Matrix> matrices, Rows out);

// Calls visit(patch, thread) for patches that cover `rows` by `outputs`. Neighbouring tasks share
// their rows, so a thread keeps those in its cache while the weights stream past.
template <class Visit>
void ForEachPatch(const Workspace& work, int rows, int outputs, const Visit& visit) {
  const int bands = DivideUp(rows, kMaxProductRows);
  const int width = PatchOutputs(work, int64_t{outputs} * bands);
  const int across = DivideUp(outputs, width);
  work.pool->Run(bands * across, [&](int task, int thread) {
    Patch patch;
    const int first_row = task / across * kMaxProductRows;
    patch.rows = std::min(kMaxProductRows, rows - first_row);
    for (int i = 0; i < patch.rows; ++i) patch.input_rows[i] = first_row + i;
    patch.first_output = task % across * width;
    patch.outputs = std::min(width, outputs - patch.first_output);
    visit(patch, thread);
  });
}

}  // namespace yoke::cpu

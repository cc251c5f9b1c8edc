// Fused GEMV, for the few rows of a decode step. Quantised weights meet 8-bit activations in
// integer dot products (dp4a). Each function returns false, having queued nothing, if the matrices
// are too wide for shared memory, and do not suit wide_gemv.h either.
#pragma once

#include <span>

#include "kernels/cuda/gemm/gemv_shape.h"
#include "kernels/cuda/launcher.h"
#include "kernels/operands.h"

namespace yoke::cuda {

// A GEMM with no more outputs than this would leave most of a GPU idle.
inline constexpr int kFewOutputs = 1024;

// Whether the projections below take `matrices` through wide_gemv.h. The answer is the same on
// every card, so that the order of a router's sums is too.
bool TakesWideGemv(std::span<const Matrix> matrices);

// Each block chooses its experts anew from the router's logits, which is quicker than waiting for
// a kernel that would do it once.
struct RouterLogits {
  const float* logits = nullptr;  // [rows][experts]
  int experts = 0;
  int experts_per_row = 0;
};

// These have the contracts of Ops::NormGemm, Gemm, BatchedGemm and GateUpGemm. Operands are
// float16 rows. Any `biases` are added to the results.
bool NormGemv(Launcher& launcher, int rows, const Normed& input, std::span<const Matrix> matrices,
              Rows out, const float* biases = nullptr);
bool Gemv(Launcher& launcher, int rows, const Operand& input, const Matrix& matrix, const Sum& sum,
          const float* biases = nullptr);
// The matrices are alike, and evenly spaced in memory.
bool BatchedGemv(Launcher& launcher, int rows, const Operand& first,
                 std::span<const Matrix> matrices, Rows out);
bool GateUpGemv(Launcher& launcher, int rows, const Normed& input, const Matrix& gate,
                const Matrix& up, const SwiGluForm& activation, void* out);

// A shared expert on its way from the router's launch to the down projections'. Empty for none.
struct SharedProducts {
  SharedFfn ffn;
  Rows products;  // Of gate, then of up, then of the output's gate.

  static int WidthFor(const SharedFfn& ffn) { return 2 * ffn.gate.rows + 4; }
};

// Computes a router's `logits` and a shared expert's products in one launch, if MoeDownGemv can
// finish that expert.
bool RouterAndSharedGemv(Launcher& launcher, int rows, const Normed& input, const Router& router,
                         const Experts& experts, const SharedProducts& shared, Rows logits);

// Whether the next two, which have the contracts of Ops::MoeGateUp and MoeDown, can run.
bool GemvFitsExperts(const Launcher& launcher, int hidden, int experts_per_row,
                     const Experts& experts);
void MoeGateUpGemv(Launcher& launcher, int rows, const Normed& input, const RouterLogits& router,
                   const Experts& experts, void* out);
void MoeDownGemv(Launcher& launcher, int rows, const Operand& input, const RouterLogits& router,
                 const Experts& experts, const SharedProducts& shared, const Sum& sum);

}  // namespace yoke::cuda

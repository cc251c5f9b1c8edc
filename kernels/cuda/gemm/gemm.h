// GEMM on tensor cores, for prefill and large decode batches, and grouped GEMM for experts. Weights
// are dequantised to float16 in registers, and never pass through shared memory.
#pragma once

#include "kernels/cuda/launcher.h"
#include "kernels/operands.h"

namespace yoke::cuda {

// The M of a block's tile. The small-M kernel splits K among its warps.
inline constexpr int kSmallMTileRows = 16;
inline constexpr int kLargeMTileRows = 128;
inline constexpr int kMostLargeMMatrices = 6;  // In one launch.

struct ExpertTile {
  int32_t expert;
  int32_t first;  // In the expert's list of pairs.
};

// A batch's (row, expert) pairs, sorted by expert. Pair p is row p / experts_per_row with one of
// its experts.
struct PairsByExpert {
  int32_t* counts = nullptr;  // [experts] pairs, then the number of tiles.
  int32_t* pairs = nullptr;   // [experts][rows]
  ExpertTile* tiles = nullptr;
  int experts = 0;
  int experts_per_row = 0;
  int rows = 0;
  int tile_rows = 0;
};

enum class Epilogue : uint8_t {
  kSum,          // float32 out = (keep ? out : 0) + scale * product
  kHalves,       // float16 out = product
  kGate,         // float16 out = SiLU(out) * product
  kGateUp,       // float16 out = SiLU(gate's product) * up's product
  kScaledQuads,  // out = product, as the halves of scaled_quad.cuh
};

struct GemmOutput {
  void* data = nullptr;
  int row_stride = 0;
  Epilogue epilogue = Epilogue::kSum;
  bool keep = false;
  float scale = 1;
  SwiGluForm activation;         // Of kGate and kGateUp.
  uint8_t* exponents = nullptr;  // Of kScaledQuads: one for every four elements of `data`.
  // Added to the product. Only for a grouped GEMM, where they are ExpertPart's.
  const float* biases = nullptr;
  float weight_scale = 1;  // Of the product, before the biases. The kernel fills it in.
};

struct GemmProblem {
  const void* input = nullptr;  // float16 rows of matrix.columns.
  int rows = 0;
  // With `slots`, the GEMM is grouped: matrix.data is unused, each pair is multiplied by the
  // matrix at `slot_offset_bytes` in its expert's slot, and pair p writes row p.
  Matrix matrix;
  // A batched GEMM has several matrices, this far apart. Each takes the next `rows` of the input,
  // and writes the next columns of a float32 output.
  int batch = 1;
  int64_t batch_stride_bytes = 0;
  const std::byte* const* slots = nullptr;
  int64_t slot_offset_bytes = 0;
  int first_expert = 0;  // Only these experts' pairs are multiplied.
  int end_expert = 0;
  int bias_stride = 0;
  const float* scales = nullptr;  // ExpertPart's.
  PairsByExpert groups;
  int pairs_per_input_row = 1;
  GemmOutput out;
  // The previous kernel was a GEMM that had this input too, so the two may run side by side.
  bool shares_input = false;
  // Scratch memory for split-K, which the large-M kernel uses as far as this allows.
  std::span<float> split_sums;
  int64_t up_offset_bytes = 0;  // With kGateUp, from the gate to an up of the same type.
};

// The tile height of a grouped GEMM with that many pairs.
int ChooseExpertTileRows(int pairs, int experts);

void LaunchGemm(Launcher& launcher, const GemmProblem& problem);

// Takes each of `matrices` in place of the problem's. Their float32 results lie side by side.
void LaunchGemms(Launcher& launcher, GemmProblem problem, std::span<const Matrix> matrices);

// Writes the activation of the two products into `out`, as float16 rows.
void LaunchGateUp(Launcher& launcher, GemmProblem gate, GemmProblem up,
                  const SwiGluForm& activation, void* out);

// The kernels that those choose between. A grouped GEMM has at most `tiles` tiles of rows.
void LaunchSmallMGemm(Launcher& launcher, const GemmProblem& problem, int tiles);
void LaunchLargeMGemm(Launcher& launcher, const GemmProblem& problem,
                      std::span<const Matrix> matrices);
void LaunchGroupedLargeMGemm(Launcher& launcher, const GemmProblem& problem, int tiles);

}  // namespace yoke::cuda

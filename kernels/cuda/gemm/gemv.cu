#include <algorithm>
#include <array>

#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/gemv.h"
#include "kernels/cuda/gemm/gemv_block.cuh"
#include "kernels/cuda/gemm/wide_gemv.h"
#include "kernels/cuda/moe/choose_experts.cuh"

namespace yoke::cuda {
namespace {

// Keeps the compiler from putting off the arithmetic behind `address` until the block's last
// moment.
template <typename T>
YOKE_DEVICE T* ComputedNow(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// One element of a Sum.
class SumElement {
 public:
  YOKE_DEVICE SumElement(const Sum& sum, int row, int column)
      : sum_(sum), address_(ComputedNow(sum.rows.data + int64_t{row} * sum.rows.width + column)) {}

  // An element has one writer, so the atomic is deterministic. It only saves waiting for a load.
  YOKE_DEVICE void Add(float value) const {
    if (sum_.keep) {
      atomicAdd(address_, sum_.scale * value);
    } else {
      *address_ = sum_.scale * value;
    }
  }

 private:
  const Sum& sum_;
  float* address_;
};

struct GemvArgs {
  GemvShape shape;
  GemvInput input;
  GemvWeights matrices[kMaxGemvMatrices];
  int first_block[kMaxGemvMatrices];
  int first_column[kMaxGemvMatrices];
  int64_t batch_stride_bytes;
  Sum sum;
};

// The grid is (blocks of each matrix in turn, input rows, the matrices of a batched GEMV).
__global__ void __launch_bounds__(kGemvThreads, 2)
    GemvKernel(const __grid_constant__ GemvArgs args) {
  FetchArguments(args);
  int matrix = 0;
#pragma unroll
  for (int i = 1; i < kMaxGemvMatrices; ++i) matrix += blockIdx.x >= args.first_block[i];
  const int first_row = (blockIdx.x - args.first_block[matrix]) * args.shape.block_rows;
  StagedInput input(args.shape, args.input, blockIdx.z * gridDim.y + blockIdx.y, 1);
  GemvWeights weights = args.matrices[matrix];
  weights.address += blockIdx.z * args.batch_stride_bytes;
  GemvBlock block(args.shape, weights, first_row);
  block.RequestWeights();

  const int first_column = args.first_column[matrix] + blockIdx.z * weights.rows;
  const SumElement out(args.sum, blockIdx.y, first_column + first_row + threadIdx.x);

  AwaitPrevious();
  input.Load();
  AllowNext();
  block.Multiply(input);
  if (block.has_row()) out.Add(block.RowSum(0) * input.scale() * args.matrices[matrix].scale);
}

struct GatedArgs {
  GemvShape shape;
  GemvInput input;
  GemvWeights gate_and_up[2];
  const std::byte* const* slots;  // Null for a dense block.
  RouterLogits router;
  SwiGluForm activation;
  const float* biases[2];  // The experts' of gate and up: both, or neither.
  int bias_stride;
  const float* scales[2];  // Likewise, but either may be null.
  half* out;
};

// The grid is (blocks, a row's experts, input rows).
__global__ void __launch_bounds__(kGemvThreads, 2)
    GateUpKernel(const __grid_constant__ GatedArgs args) {
  __shared__ int expert;
  FetchArguments(args);
  const int first_row = blockIdx.x * args.shape.block_rows;
  StagedInput input(args.shape, args.input, blockIdx.z, 1);
  GemvBlock block(args.shape, args.gate_and_up[GemvBlock::BranchOf(args.shape)], first_row);
  const int pair = blockIdx.z * gridDim.y + blockIdx.y;
  half* out = ComputedNow(args.out + pair * args.gate_and_up[0].rows + first_row + threadIdx.x);
  if (args.slots == nullptr) {
    block.RequestWeights();
    AwaitPrevious();
    input.Load();
  } else {
    // The previous kernel is the router, so here it is the input that is known early.
    __shared__ const std::byte* slots[kMaxExperts];
    static_assert(kMaxExperts <= kGemvThreads);
    const std::byte* slot = threadIdx.x < args.router.experts ? args.slots[threadIdx.x] : nullptr;
    input.Load();
    slots[threadIdx.x] = slot;
    AwaitPrevious();
    if (Warp() == kIdlestWarp) {
      const uint32_t key = BestKeys(args.router.logits + blockIdx.z * args.router.experts,
                                    args.router.experts, blockIdx.y + 1);
      if (Lane() == blockIdx.y) expert = ExpertOf(key);
    }
    __syncthreads();
    if (slots[expert] == nullptr) return;
    block.RequestWeights(slots[expert]);
  }
  AllowNext();

  const auto scale_of = [&](int i) {
    return args.scales[i] != nullptr ? args.scales[i][expert] : args.gate_and_up[i].scale;
  };
  const float2 scales = {scale_of(0), scale_of(1)};
  block.Multiply(input);
  if (!block.has_row()) return;
  float gate = block.RowSum(0) * input.scale() * scales.x;
  float up = block.RowSum(1) * input.scale() * scales.y;
  if (args.biases[0] != nullptr) {
    const int index = expert * args.bias_stride + first_row + threadIdx.x;
    gate += args.biases[0][index];
    up += args.biases[1][index];
  }
  *out = __float2half(Saturate(Gated(gate, up, args.activation)));
}

struct DownArgs {
  GemvShape shape;
  GemvInput input;
  GemvWeights down;
  const std::byte* const* slots;
  RouterLogits router;
  Sum sum;
  const float* biases;
  int bias_stride;
  const float* scales;
};

// The grid is (blocks, input rows).
__global__ void __launch_bounds__(kGemvThreads, 2)
    MoeDownKernel(const __grid_constant__ DownArgs args) {
  __shared__ const std::byte* slots[kMaxExpertsPerRow];
  __shared__ float weights[kMaxExpertsPerRow];
  __shared__ int experts[kMaxExpertsPerRow];
  FetchArguments(args);
  const int count = args.router.experts_per_row;
  if (Warp() == kIdlestWarp) {
    const Choice choice = ChooseExperts(args.router.logits + blockIdx.y * args.router.experts,
                                        args.router.experts, count);
    if (Lane() < count) {
      slots[Lane()] = args.slots[choice.expert];
      weights[Lane()] = choice.weight;
      experts[Lane()] = choice.expert;
    }
  }
  const int first_row = blockIdx.x * args.shape.block_rows;
  StagedInput input(args.shape, args.input, blockIdx.y * count, count);
  GemvBlock block(args.shape, args.down, first_row);
  const int choice = min(block.branch(), count - 1);
  if (block.branch() < count && slots[choice] != nullptr) block.RequestWeights(slots[choice]);

  const float scale = args.scales != nullptr ? args.scales[experts[choice]] : 1;
  const SumElement out(args.sum, blockIdx.y, first_row + threadIdx.x);

  AwaitPrevious();
  input.Load();
  AllowNext();
  block.Multiply(input, choice, weights[choice] * scale);
  if (!block.has_row()) return;
  float sum = block.RowSum(0, count);
#pragma unroll 1
  for (int i = 0; args.biases != nullptr && i < count; ++i) {
    if (slots[i] == nullptr) continue;
    sum += weights[i] * args.biases[experts[i] * args.bias_stride + first_row + threadIdx.x];
  }
  out.Add(sum);
}

GemvWeights WeightsOf(const Matrix& matrix) {
  return {reinterpret_cast<int64_t>(matrix.data), matrix.rows, matrix.type,
          PlaneWidthsOf(matrix.type), matrix.scale};
}

GemvWeights WeightsOf(const ExpertPart& part, int rows) {
  return {part.offset_bytes, rows, part.type, PlaneWidthsOf(part.type)};
}

GemvInput InputOf(const Operand& operand) {
  return {.halves = static_cast<const half*>(operand.data)};
}

Grid GridOf(const GemvShape& shape, int x, int y, int z = 1) {
  return {dim3(x, y, z), kGemvThreads, shape.shared_bytes, Cache::kSmallest};
}

bool LaunchGemv(Launcher& launcher, int rows, const GemvInput& input,
                std::span<const Matrix> matrices, const Sum& sum, bool is_batched = false) {
  if (TakesWideGemv(matrices)) {
    Sum part = sum;
    for (int first_vector = 0; const Matrix& matrix : matrices) {
      WideGemv(launcher, rows, input, first_vector, matrix, part);
      first_vector += is_batched ? rows : 0;
      part.rows.data += matrix.rows;
    }
    return true;
  }
  const std::optional<GemvShape> shape = ChooseGemvShape(
      {.matrices = matrices, .side_by_side = true, .copies = rows}, launcher.traits());
  if (!shape) return false;
  GemvArgs args = {.shape = *shape, .input = input, .sum = sum};
  const int batch = is_batched ? static_cast<int>(matrices.size()) : 1;
  if (batch > 1) {
    args.batch_stride_bytes = matrices[1].data - matrices[0].data;
    matrices = matrices.first(1);
  }
  YOKE_CHECK(matrices.size() <= kMaxGemvMatrices);
  int blocks = 0;
  int columns = 0;
  for (size_t i = 0; i < kMaxGemvMatrices; ++i) {
    args.first_block[i] = blocks;
    args.first_column[i] = columns;
    if (i >= matrices.size()) continue;
    args.matrices[i] = WeightsOf(matrices[i]);
    blocks += DivideUp(matrices[i].rows, shape->block_rows);
    columns += matrices[i].rows;
  }
  launcher.Launch(GemvKernel, GridOf(*shape, blocks, rows, batch), args);
  return true;
}

std::optional<GemvShape> UpShape(const Launcher& launcher, int pairs, int hidden,
                                 const Experts& experts) {
  const std::array<Matrix, 2> matrices = {{{nullptr, experts.gate.type, experts.width, hidden},
                                           {nullptr, experts.up.type, experts.width, hidden}}};
  return ChooseGemvShape({.matrices = matrices, .branches = 2, .copies = pairs}, launcher.traits());
}

std::optional<GemvShape> DownShape(const Launcher& launcher, int rows, int hidden,
                                   int experts_per_row, const Experts& experts) {
  const Matrix down = {nullptr, experts.down.type, hidden, experts.width};
  return ChooseGemvShape({.matrices = {&down, 1},
                          .branches = experts_per_row,
                          .inputs = experts_per_row,
                          .copies = rows},
                         launcher.traits());
}

}  // namespace

bool TakesWideGemv(std::span<const Matrix> matrices) {
  const auto suits = [](const Matrix& m) { return IsFloat(m.type) && m.rows <= kFewOutputs; };
  return std::ranges::all_of(matrices, suits) && !FitsEveryCard(matrices);
}

bool NormGemv(Launcher& launcher, int rows, const Normed& input, std::span<const Matrix> matrices,
              Rows out) {
  return LaunchGemv(launcher, rows, {.normed = input}, matrices, {.rows = out, .keep = false});
}

bool Gemv(Launcher& launcher, int rows, const Operand& input, const Matrix& matrix,
          const Sum& sum) {
  return LaunchGemv(launcher, rows, InputOf(input), {&matrix, 1}, sum);
}

bool BatchedGemv(Launcher& launcher, int rows, const Operand& first,
                 std::span<const Matrix> matrices, Rows out) {
  return LaunchGemv(launcher, rows, InputOf(first), matrices, {.rows = out, .keep = false}, true);
}

bool GateUpGemv(Launcher& launcher, int rows, const Normed& input, const Matrix& gate,
                const Matrix& up, const SwiGluForm& activation, void* out) {
  const std::array matrices = {gate, up};
  const std::optional<GemvShape> shape =
      ChooseGemvShape({.matrices = matrices, .branches = 2, .copies = rows}, launcher.traits());
  if (!shape) return false;
  launcher.Launch(GateUpKernel, GridOf(*shape, DivideUp(gate.rows, shape->block_rows), 1, rows),
                  {.shape = *shape,
                   .input = {.normed = input},
                   .gate_and_up = {WeightsOf(gate), WeightsOf(up)},
                   .activation = activation,
                   .out = static_cast<half*>(out)});
  return true;
}

bool GemvFitsExperts(const Launcher& launcher, int hidden, int experts_per_row,
                     const Experts& experts) {
  return UpShape(launcher, 1, hidden, experts) &&
         DownShape(launcher, 1, hidden, experts_per_row, experts);
}

void MoeGateUpGemv(Launcher& launcher, int rows, const Normed& input, const RouterLogits& router,
                   const Experts& experts, void* out) {
  const GemvShape shape =
      UpShape(launcher, rows * router.experts_per_row, input.rows.width, experts).value();
  launcher.Launch(
      GateUpKernel,
      GridOf(shape, DivideUp(experts.width, shape.block_rows), router.experts_per_row, rows),
      {.shape = shape,
       .input = {.normed = input},
       .gate_and_up = {WeightsOf(experts.gate, experts.width),
                       WeightsOf(experts.up, experts.width)},
       .slots = experts.slots,
       .router = router,
       .activation = experts.activation,
       .biases = {experts.gate.biases, experts.up.biases},
       .bias_stride = experts.gate.bias_stride,
       .scales = {experts.gate.scales, experts.up.scales},
       .out = static_cast<half*>(out)});
}

void MoeDownGemv(Launcher& launcher, int rows, const Operand& input, const RouterLogits& router,
                 const Experts& experts, const Sum& sum) {
  const int hidden = sum.rows.width;
  const GemvShape shape =
      DownShape(launcher, rows, hidden, router.experts_per_row, experts).value();
  launcher.Launch(MoeDownKernel, GridOf(shape, DivideUp(hidden, shape.block_rows), rows),
                  {shape, InputOf(input), WeightsOf(experts.down, hidden), experts.slots, router,
                   sum, experts.down.biases, experts.down.bias_stride, experts.down.scales});
}

}  // namespace yoke::cuda

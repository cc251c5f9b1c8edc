#include <algorithm>
#include <array>

#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/matvec.h"
#include "kernels/cuda/gemm/matvec_block.cuh"
#include "kernels/cuda/gemm/wide_matvec.h"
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

  // An element has one writer, so the atomic leaves no order open. It only saves waiting for a
  // load.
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

struct ProjectArgs {
  MatVecShape shape;
  MatVecInput input;
  MatVecWeights matrices[kMaxMatVecMatrices];
  int first_block[kMaxMatVecMatrices];
  int first_column[kMaxMatVecMatrices];
  int input_step;  // In rows, from one matrix's input to the next's.
  Sum sum;
};

// The grid is (blocks of each matrix in turn, input rows).
__global__ void __launch_bounds__(kMatVecThreads, 2)
    ProjectRows(const __grid_constant__ ProjectArgs args) {
  FetchArguments(args);
  int matrix = 0;
#pragma unroll
  for (int i = 1; i < kMaxMatVecMatrices; ++i) matrix += blockIdx.x >= args.first_block[i];
  const int first_row = (blockIdx.x - args.first_block[matrix]) * args.shape.block_rows;
  StagedInput input(args.shape, args.input, matrix * args.input_step + blockIdx.y, 1);
  MatVecBlock block(args.shape, args.matrices[matrix], first_row);
  block.RequestWeights();

  const SumElement out(args.sum, blockIdx.y, args.first_column[matrix] + first_row + threadIdx.x);

  AwaitPrevious();
  input.Load();
  AllowNext();
  block.Multiply(input);
  if (block.has_row()) out.Add(block.RowSum(0) * input.scale());
}

struct GatedArgs {
  MatVecShape shape;
  MatVecInput input;
  MatVecWeights gate_and_up[2];
  const std::byte* const* slots;  // Null for a dense block.
  RouterLogits router;
  SwiGluForm activation;
  const float* biases[2];  // The experts' of gate and up: both, or neither.
  int bias_stride;
  half* out;
};

// The grid is (blocks, a row's experts, input rows).
__global__ void __launch_bounds__(kMatVecThreads, 2)
    GatedRows(const __grid_constant__ GatedArgs args) {
  __shared__ int expert;
  FetchArguments(args);
  const int first_row = blockIdx.x * args.shape.block_rows;
  StagedInput input(args.shape, args.input, blockIdx.z, 1);
  MatVecBlock block(args.shape, args.gate_and_up[MatVecBlock::StreamOf(args.shape)], first_row);
  const int pair = blockIdx.z * gridDim.y + blockIdx.y;
  half* out = ComputedNow(args.out + pair * args.gate_and_up[0].rows + first_row + threadIdx.x);
  if (args.slots == nullptr) {
    block.RequestWeights();
    AwaitPrevious();
    input.Load();
  } else {
    // The previous kernel is the router, so here it is the input that is known early.
    __shared__ const std::byte* slots[kMaxExperts];
    static_assert(kMaxExperts <= kMatVecThreads);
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

  block.Multiply(input);
  if (!block.has_row()) return;
  float gate = block.RowSum(0) * input.scale();
  float up = block.RowSum(1) * input.scale();
  if (args.biases[0] != nullptr) {
    const int index = expert * args.bias_stride + first_row + threadIdx.x;
    gate += args.biases[0][index];
    up += args.biases[1][index];
  }
  *out = __float2half(Saturate(Gated(gate, up, args.activation)));
}

struct DownArgs {
  MatVecShape shape;
  MatVecInput input;
  MatVecWeights down;
  const std::byte* const* slots;
  RouterLogits router;
  Sum sum;
  const float* biases;
  int bias_stride;
};

// The grid is (blocks, input rows).
__global__ void __launch_bounds__(kMatVecThreads, 2)
    SumExpertRows(const __grid_constant__ DownArgs args) {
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
  MatVecBlock block(args.shape, args.down, first_row);
  const int choice = min(block.stream(), count - 1);
  if (block.stream() < count && slots[choice] != nullptr) block.RequestWeights(slots[choice]);

  const SumElement out(args.sum, blockIdx.y, first_row + threadIdx.x);

  AwaitPrevious();
  input.Load();
  AllowNext();
  block.Multiply(input, choice, weights[choice]);
  if (!block.has_row()) return;
  float sum = block.RowSum(0, count);
#pragma unroll 1
  for (int i = 0; args.biases != nullptr && i < count; ++i) {
    if (slots[i] == nullptr) continue;
    sum += weights[i] * args.biases[experts[i] * args.bias_stride + first_row + threadIdx.x];
  }
  out.Add(sum);
}

MatVecWeights WeightsOf(const Matrix& matrix) {
  return {reinterpret_cast<int64_t>(matrix.data), matrix.rows, matrix.type,
          PlaneWidthsOf(matrix.type)};
}

MatVecWeights WeightsOf(const ExpertPart& part, int rows) {
  return {part.offset_bytes, rows, part.type, PlaneWidthsOf(part.type)};
}

MatVecInput InputOf(const Operand& operand) {
  return {.halves = static_cast<const half*>(operand.data)};
}

Grid GridOf(const MatVecShape& shape, int x, int y, int z = 1) {
  return {dim3(x, y, z), kMatVecThreads, shape.shared_bytes, Cache::kSmallest};
}

bool Project(Queue& queue, int rows, const MatVecInput& input, std::span<const Matrix> matrices,
             const Sum& sum, int input_step = 0) {
  YOKE_CHECK(matrices.size() <= kMaxMatVecMatrices);
  if (TakesWideMatVec(matrices)) {
    Sum part = sum;
    for (int first_vector = 0; const Matrix& matrix : matrices) {
      WideMatVec(queue, rows, input, first_vector, matrix, part);
      first_vector += input_step;
      part.rows.data += matrix.rows;
    }
    return true;
  }
  const std::optional<MatVecShape> shape = ChooseMatVecShape(
      {.matrices = matrices, .side_by_side = true, .copies = rows}, queue.traits());
  if (!shape) return false;
  ProjectArgs args = {.shape = *shape, .input = input, .input_step = input_step, .sum = sum};
  int blocks = 0;
  int columns = 0;
  for (size_t i = 0; i < kMaxMatVecMatrices; ++i) {
    args.first_block[i] = blocks;
    args.first_column[i] = columns;
    if (i >= matrices.size()) continue;
    args.matrices[i] = WeightsOf(matrices[i]);
    blocks += DivideUp(matrices[i].rows, shape->block_rows);
    columns += matrices[i].rows;
  }
  queue.Launch(ProjectRows, GridOf(*shape, blocks, rows), args);
  return true;
}

std::optional<MatVecShape> UpShape(const Queue& queue, int pairs, int hidden,
                                   const Experts& experts) {
  const std::array<Matrix, 2> matrices = {{{nullptr, experts.gate.type, experts.width, hidden},
                                           {nullptr, experts.up.type, experts.width, hidden}}};
  return ChooseMatVecShape({.matrices = matrices, .streams = 2, .copies = pairs}, queue.traits());
}

std::optional<MatVecShape> DownShape(const Queue& queue, int rows, int hidden, int experts_per_row,
                                     const Experts& experts) {
  const Matrix down = {nullptr, experts.down.type, hidden, experts.width};
  return ChooseMatVecShape({.matrices = {&down, 1},
                            .streams = experts_per_row,
                            .inputs = experts_per_row,
                            .copies = rows},
                           queue.traits());
}

}  // namespace

bool TakesWideMatVec(std::span<const Matrix> matrices) {
  const auto suits = [](const Matrix& m) { return IsFloat(m.type) && m.rows <= kFewOutputs; };
  return std::ranges::all_of(matrices, suits) && !FitsEveryCard(matrices);
}

bool MatVecProject(Queue& queue, int rows, const Normed& input, std::span<const Matrix> matrices,
                   Rows out) {
  return Project(queue, rows, {.normed = input}, matrices, {.rows = out, .keep = false});
}

bool MatVecProjectInto(Queue& queue, int rows, const Operand& input, const Matrix& matrix,
                       const Sum& sum) {
  return Project(queue, rows, InputOf(input), {&matrix, 1}, sum);
}

bool MatVecProjectEach(Queue& queue, int rows, const Operand& first,
                       std::span<const Matrix> matrices, Rows out) {
  return Project(queue, rows, InputOf(first), matrices, {.rows = out, .keep = false}, rows);
}

bool MatVecGatedUp(Queue& queue, int rows, const Normed& input, const Matrix& gate,
                   const Matrix& up, float limit, void* out) {
  const std::array matrices = {gate, up};
  const std::optional<MatVecShape> shape =
      ChooseMatVecShape({.matrices = matrices, .streams = 2, .copies = rows}, queue.traits());
  if (!shape) return false;
  queue.Launch(GatedRows, GridOf(*shape, DivideUp(gate.rows, shape->block_rows), 1, rows),
               {.shape = *shape,
                .input = {.normed = input},
                .gate_and_up = {WeightsOf(gate), WeightsOf(up)},
                .activation = {limit},
                .out = static_cast<half*>(out)});
  return true;
}

bool MatVecFitsExperts(const Queue& queue, int hidden, int experts_per_row,
                       const Experts& experts) {
  return UpShape(queue, 1, hidden, experts) &&
         DownShape(queue, 1, hidden, experts_per_row, experts);
}

void MatVecExpertsUp(Queue& queue, int rows, const Normed& input, const RouterLogits& router,
                     const Experts& experts, void* out) {
  const MatVecShape shape =
      UpShape(queue, rows * router.experts_per_row, input.rows.width, experts).value();
  queue.Launch(
      GatedRows,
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
       .out = static_cast<half*>(out)});
}

void MatVecExpertsDown(Queue& queue, int rows, const Operand& input, const RouterLogits& router,
                       const Experts& experts, const Sum& sum) {
  const int hidden = sum.rows.width;
  const MatVecShape shape = DownShape(queue, rows, hidden, router.experts_per_row, experts).value();
  queue.Launch(SumExpertRows, GridOf(shape, DivideUp(hidden, shape.block_rows), rows),
               {shape, InputOf(input), WeightsOf(experts.down, hidden), experts.slots, router, sum,
                experts.down.biases, experts.down.bias_stride});
}

}  // namespace yoke::cuda

#include <algorithm>
#include <array>
#include <utility>

#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/gemv.h"
#include "kernels/cuda/gemm/gemv_block.cuh"
#include "kernels/cuda/gemm/wide_gemv.h"
#include "kernels/cuda/moe/block_top_k.cuh"
#include "kernels/cuda/read_ahead.cuh"
#include "kernels/history.h"

namespace yoke::cuda {
namespace {

static_assert(BlockTopK::kThreads <= kFewestGemvThreads);

struct GemvArgs {
  GemvShape shape;
  GemvInput input;
  int rows;
  int64_t batch_stride_bytes;
  bool keep;
  ReadAhead ahead;
  int first_block[kMaxGemvMatrices];
  Rows outs[kMaxGemvMatrices];
  const float* biases[kMaxGemvMatrices];
  GemvWeights matrices[kMaxGemvMatrices];
};

// The grid is (blocks of each matrix in turn, blocks of input rows, the matrices of a batched
// GEMV).
template <bool kStaged, bool kMany>
__global__ void __launch_bounds__(kMostGemvThreads)
    GemvKernel(const __grid_constant__ GemvArgs args) {
  FetchArguments(args);
  int matrix = 0;
#pragma unroll
  for (int i = 1; i < kMaxGemvMatrices; ++i) matrix += blockIdx.x >= args.first_block[i];
  const int inputs = kMany ? args.shape.inputs : 1;
  const int first_input = blockIdx.y * inputs;
  StagedInput<kMany> input(args.shape, args.input, blockIdx.z * args.rows + first_input,
                           kMany ? min(inputs, args.rows - first_input) : 1);
  const GemvWeights& weights = args.matrices[matrix];
  GemvBlock<kStaged, kMany> block(args.shape, weights, blockIdx.x - args.first_block[matrix]);
  block.RequestWeights(blockIdx.z * args.batch_stride_bytes);
  block.StageCodebooks();
  const float* biases = args.biases[matrix];
  if (biases != nullptr && block.has_result(input)) PrefetchToL2(biases + block.own_row());

  AwaitPrevious();
  input.Load();
  AllowNext();
  block.Run(
      input, 0, 1, [&] { args.ahead.Start(); },
      [&](int row) {
        float* out =
            RowOf(args.outs[matrix], first_input + block.own_input()) + blockIdx.z * weights.rows;
        const float bias = biases != nullptr ? biases[row] : 0;
        const float product = block.Result(0) * input.scale(block.own_input());
        Accumulate(out + row, fmaf(product, weights.scale, bias), args.keep);
      });
}

struct GatedArgs {
  GemvShape shape;
  GemvInput input;
  int rows;
  int blocks;  // For one matrix.
  GemvWeights gate_and_up[2];
  SwiGluForm activation;
  half* out;
  ReadAhead ahead;  // For experts, the start of their down projection in a slot.

  // Null for a dense block.
  const std::byte* const* slots;
  RouterLogits router;
  const float* biases[2];  // Of gate and up: both, or neither.
  int bias_stride;
  const float* scales[2];  // Likewise, but either may be null.
};

// The grid is (the blocks of each of a row's experts in turn, 1, blocks of input rows).
template <bool kStaged, bool kMany>
__global__ void __launch_bounds__(kMostGemvThreads)
    GateUpKernel(const __grid_constant__ GatedArgs args) {
  __shared__ int expert;
  __shared__ const std::byte* slot;
  FetchArguments(args);
  const bool is_routed = !kMany && args.slots != nullptr;
  const int choices = is_routed ? args.router.experts_per_row : 1;
  const int choice = blockIdx.x / args.blocks;
  const int inputs = kMany ? args.shape.inputs : 1;
  const int first_input = blockIdx.z * inputs;
  StagedInput<kMany> input(args.shape, args.input, first_input,
                           kMany ? min(inputs, args.rows - first_input) : 1);
  GemvBlock<kStaged, kMany> block(
      args.shape, args.gate_and_up[GemvBlock<kStaged, kMany>::IsLastBranch(args.shape)],
      blockIdx.x % args.blocks, 2);
  float2 scales = {args.gate_and_up[0].scale, args.gate_and_up[1].scale};
  if (is_routed) {
    // The previous kernel is the router, so here it is the input that is known early.
    const BlockTopK top_k(args.router.experts);
    const int own = max(top_k.expert(), 0);
    const float* logit = args.router.logits + blockIdx.z * args.router.experts + own;
    block.StageCodebooks();
    input.Load();
    AwaitPrevious();
    const std::byte* own_slot = args.slots[own];
    if (top_k.Rank(*logit, choice + 1) == choice) expert = own, slot = own_slot;
    __syncthreads();
    if (slot == nullptr) return;
    block.RequestWeights(reinterpret_cast<int64_t>(slot));
    if (args.scales[0] != nullptr) scales.x = args.scales[0][expert];
    if (args.scales[1] != nullptr) scales.y = args.scales[1][expert];
  } else {
    block.RequestWeights();
    block.StageCodebooks();
    AwaitPrevious();
    input.Load();
  }
  AllowNext();
  block.Run(
      input, 0, 1, [&] { args.ahead.Start(is_routed ? slot : nullptr); },
      [&](int row) {
        float2 biases = {};
        if (args.biases[0] != nullptr) {
          biases = {args.biases[0][expert * args.bias_stride + row],
                    args.biases[1][expert * args.bias_stride + row]};
        }
        const float scale = input.scale(block.own_input());
        const int pair = (first_input + block.own_input()) * choices + choice;
        args.out[pair * args.gate_and_up[0].rows + row] = __float2half(
            Saturate(Gated(fmaf(block.Result(0) * scale, scales.x, biases.x),
                           fmaf(block.Result(1) * scale, scales.y, biases.y), args.activation)));
      });
}

struct DownArgs {
  GemvShape shape;
  GemvInput input;
  GemvWeights down[2];  // The routed experts', and the last branch's.
  const std::byte* const* slots;
  RouterLogits router;
  Sum sum;
  const float* biases;
  int bias_stride;
  const float* scales;
  ReadAhead ahead;

  // If set, a shared expert is the last branch.
  Rows shared_products;
  SwiGluForm shared_activation;
  bool is_shared_gated;
};

// The router's launch has left its products, so they are known early.
YOKE_DEVICE void StageSharedExpert(const DownArgs& args, const StagedInput<false>& input) {
  const int pieces = 4 * args.shape.groups;
  const float* products = RowOf(args.shared_products, blockIdx.y);
#pragma unroll 1
  for (int piece = threadIdx.x; piece - Lane() < pieces; piece += blockDim.x) {
    const int read = min(piece, pieces - 1);
    const Piece values =
        Piece::At(products, read)
            .Map([&](float gate, float up) { return Gated(gate, up, args.shared_activation); },
                 Piece::At(products, pieces + read));
    input.Store(values, input.vectors() * pieces + piece, piece < pieces);
  }
}

// The grid is (blocks, input rows).
template <bool kStaged>
__global__ void __launch_bounds__(kMostGemvThreads)
    MoeDownKernel(const __grid_constant__ DownArgs args) {
  __shared__ const std::byte* slots[kMaxExpertsPerRow];
  __shared__ float logits[kMaxExpertsPerRow];
  __shared__ int experts[kMaxExpertsPerRow];
  __shared__ float weights[kMaxExpertsPerRow];
  FetchArguments(args);
  const int count = args.router.experts_per_row;
  const BlockTopK top_k(args.router.experts);
  const int own = max(top_k.expert(), 0);
  const float logit = args.router.logits[blockIdx.y * args.router.experts + own];
  const std::byte* own_slot = args.slots[own];
  if (const int rank = top_k.Rank(logit, count); rank < count) {
    slots[rank] = own_slot, logits[rank] = logit, experts[rank] = own;
  }
  const int branches = count + (args.shared_products.data != nullptr);
  StagedInput<false> input(args.shape, args.input, blockIdx.y * count, count);
  GemvBlock<kStaged, false> block(args.shape,
                                  args.down[GemvBlock<kStaged, false>::IsLastBranch(args.shape)],
                                  blockIdx.x, branches);
  const bool is_shared = block.branch() == count;
  const int choice = min(block.branch(), count - 1);
  block.RequestWeights(is_shared ? 0 : reinterpret_cast<int64_t>(slots[choice]),
                       is_shared || slots[choice] != nullptr);
  block.StageCodebooks();

  const float weight = args.sum.scale * SoftmaxOfChosen(logits[min(Lane(), count - 1)], count);
  if (threadIdx.x < count) weights[threadIdx.x] = weight;
  float factor = __shfl_sync(kAllLanes, weight, choice);
  if (is_shared) {
    const float* gate =
        RowOf(args.shared_products, blockIdx.y) + 2 * kGroupWeights * args.shape.groups;
    factor = args.down[1].scale * (args.is_shared_gated ? Sigmoid(*gate) : 1);
  } else if (args.scales != nullptr) {
    factor *= args.scales[experts[choice]];
  }
  if (branches > count) StageSharedExpert(args, input);

  AwaitPrevious();
  input.Load();
  AllowNext();
  block.Run(
      input, block.branch(), factor, [&] { args.ahead.Start(); },
      [&](int row) {
        float sum = block.Result(0, branches);
#pragma unroll 1
        for (int i = 0; args.biases != nullptr && i < count; ++i) {
          if (slots[i] != nullptr)
            sum += weights[i] * args.biases[experts[i] * args.bias_stride + row];
        }
        Accumulate(RowOf(args.sum.rows, blockIdx.y) + row, sum, args.sum.keep);
      });
}

// By a shape's form().
const std::array kGemvKernels = {GemvKernel<false, false>, GemvKernel<true, false>,
                                 GemvKernel<false, true>, GemvKernel<true, true>};
const std::array kGateUpKernels = {GateUpKernel<false, false>, GateUpKernel<true, false>,
                                   GateUpKernel<false, true>, GateUpKernel<true, true>};
const std::array kMoeDownKernels = {MoeDownKernel<false>, MoeDownKernel<true>};

GemvWeights WeightsOf(const ExpertPart& part, int rows, const GemvShape& shape) {
  return GemvWeights::Of({reinterpret_cast<const std::byte*>(part.offset_bytes), part.type, rows},
                         shape);
}

GemvInput InputOf(const Operand& operand) {
  return {.halves = static_cast<const half*>(operand.data)};
}

// Loads that are in flight need room in the L1 cache.
Grid GridOf(const GemvShape& shape, int x, int y, int z = 1) {
  return {dim3(x, y, z), shape.threads, shape.shared_bytes,
          shape.is_staged ? Cache::kSmallest : Cache::kLargest};
}

struct GemvOptions {
  const float* biases = nullptr;  // Of all matrices' results.
  bool is_batched = false;
  Rows others;  // If set, where the results of the second and later matrices start.
};

// Each matrix's results follow the one before's.
bool LaunchGemv(Launcher& launcher, int rows, const GemvInput& input,
                std::span<const Matrix> matrices, Sum sum, const GemvOptions& options) {
  auto [biases, is_batched, others] = options;
  if (TakesWideGemv(matrices) && others.data == nullptr) {
    if (biases != nullptr) return false;
    for (int first_vector = 0; const Matrix& matrix : matrices) {
      WideGemv(launcher, rows, input, first_vector, matrix, sum);
      first_vector += is_batched ? rows : 0;
      sum.rows.data += matrix.rows;
    }
    return true;
  }
  const int batch = is_batched ? static_cast<int>(matrices.size()) : 1;
  const int64_t stride_bytes = batch > 1 ? matrices[1].data - matrices[0].data : 0;
  if (is_batched) matrices = matrices.first(1);
  YOKE_CHECK(matrices.size() <= kMaxGemvMatrices);
  const int inputs = ChooseGemvInputs(matrices, rows);
  const int copies = DivideUp(rows, inputs);
  const std::optional<GemvShape> shape =
      ChooseGemvShape({matrices, true, 1, inputs, inputs, copies * batch, rows}, launcher.traits());
  if (!shape) return false;
  GemvArgs args = {*shape, input, rows, stride_bytes, sum.keep};
  int blocks = 0;
  for (size_t i = 0; i < kMaxGemvMatrices; ++i) {
    args.first_block[i] = blocks;
    if (i >= matrices.size()) continue;
    if (i == 1 && others.data != nullptr) sum.rows = others;
    args.outs[i] = sum.rows;
    if (biases != nullptr) args.biases[i] = std::exchange(biases, biases + matrices[i].rows);
    args.matrices[i] = GemvWeights::Of(matrices[i], *shape, i);
    args.matrices[i].scale *= sum.scale;
    blocks += DivideUp(matrices[i].rows, shape->block_rows[i]);
    sum.rows.data += matrices[i].rows;
  }
  args.ahead = ReadAhead::ByLastWave(launcher, blocks * copies * batch);
  launcher.Launch(kGemvKernels[shape->form()], GridOf(*shape, blocks, copies, batch), args);
  return true;
}

std::optional<GemvShape> UpShape(const Launcher& launcher, int rows, int hidden,
                                 int experts_per_row, const Experts& experts) {
  const std::array<Matrix, 2> matrices = {{{nullptr, experts.gate.type, experts.width, hidden},
                                           {nullptr, experts.up.type, experts.width, hidden}}};
  return ChooseGemvShape({.matrices = matrices,
                          .branches = 2,
                          .copies = rows * experts_per_row,
                          .batch_rows = rows,
                          .follows_router = true},
                         launcher.traits());
}

// `shared` may have no rows.
std::optional<GemvShape> DownShape(const Launcher& launcher, int rows, int hidden,
                                   int experts_per_row, const Experts& experts,
                                   const Matrix& shared = {}) {
  const Matrix routed = {nullptr, experts.down.type, hidden, experts.width};
  const int branches = experts_per_row + (shared.rows > 0);
  const std::array matrices = {routed, shared.rows > 0 ? shared : routed};
  return ChooseGemvShape({.matrices = matrices,
                          .branches = branches,
                          .vectors = branches,
                          .copies = rows,
                          .batch_rows = rows},
                         launcher.traits());
}

}  // namespace

bool TakesWideGemv(std::span<const Matrix> matrices) {
  const auto suits = [](const Matrix& m) { return IsFloat(m.type) && m.rows <= kFewOutputs; };
  return std::ranges::all_of(matrices, suits) &&
         !FitsEveryCard(matrices.first(std::min<size_t>(matrices.size(), kMaxGemvMatrices)));
}

bool NormGemv(Launcher& launcher, int rows, const Normed& input, std::span<const Matrix> matrices,
              Rows out, const float* biases) {
  return LaunchGemv(launcher, rows, {.normed = input}, matrices, {out, false}, {biases});
}

bool Gemv(Launcher& launcher, int rows, const Operand& input, const Matrix& matrix, const Sum& sum,
          const float* biases) {
  return LaunchGemv(launcher, rows, InputOf(input), {&matrix, 1}, sum, {biases});
}

bool BatchedGemv(Launcher& launcher, int rows, const Operand& first,
                 std::span<const Matrix> matrices, Rows out) {
  return LaunchGemv(launcher, rows, InputOf(first), matrices, {out, false}, {.is_batched = true});
}

bool GateUpGemv(Launcher& launcher, int rows, const Normed& input, const Matrix& gate,
                const Matrix& up, const SwiGluForm& activation, void* out) {
  const std::array matrices = {gate, up};
  const int inputs = ChooseGemvInputs(matrices, rows);
  const int copies = DivideUp(rows, inputs);
  const std::optional<GemvShape> shape =
      ChooseGemvShape({matrices, false, 2, inputs, inputs, copies, rows}, launcher.traits());
  if (!shape) return false;
  const int blocks = DivideUp(gate.rows, shape->block_rows[0]);
  launcher.Launch(kGateUpKernels[shape->form()], GridOf(*shape, blocks, 1, copies),
                  {
                      .shape = *shape,
                      .input = {.normed = input},
                      .rows = rows,
                      .blocks = blocks,
                      .gate_and_up = {GemvWeights::Of(gate, *shape), GemvWeights::Of(up, *shape)},
                      .activation = activation,
                      .out = static_cast<half*>(out),
                      .ahead = ReadAhead::ByLastWave(launcher, blocks * copies),
                  });
  return true;
}

bool GemvFitsExperts(const Launcher& launcher, int hidden, int experts_per_row,
                     const Experts& experts) {
  return UpShape(launcher, 1, hidden, experts_per_row, experts) &&
         DownShape(launcher, 1, hidden, experts_per_row, experts);
}

bool RouterAndSharedGemv(Launcher& launcher, int rows, const Normed& input, const Router& router,
                         const Experts& experts, const SharedProducts& shared, Rows logits) {
  const SharedFfn& ffn = shared.ffn;
  const int hidden = input.rows.width;
  const Matrix output_gate = {reinterpret_cast<const std::byte*>(ffn.output_gate), WeightType::kF32,
                              1, hidden};
  const std::array all = {router.logits, ffn.gate, ffn.up, output_gate};
  const auto matrices = std::span(all).first(ffn.output_gate != nullptr ? 4 : 3);
  // Every rank must sum the router's rows in one order, whether it has a shared expert or not.
  return router.logit_bias == nullptr && ffn.down.columns == experts.width &&
         FitsEveryCard(matrices) &&
         DownShape(launcher, 1, hidden, router.rule.top_k, experts, ffn.down) &&
         LaunchGemv(launcher, rows, {.normed = input}, matrices, {logits, false},
                    {.others = shared.products});
}

void MoeGateUpGemv(Launcher& launcher, int rows, const Normed& input, const RouterLogits& router,
                   const Experts& experts, void* out) {
  const int pairs = rows * router.experts_per_row;
  const GemvShape shape =
      UpShape(launcher, rows, input.rows.width, router.experts_per_row, experts).value();
  const int blocks = DivideUp(experts.width, shape.block_rows[0]);
  const int64_t down_bytes = input.rows.width * WeightBytes(experts.down.type, experts.width);
  launcher.Launch(
      kGateUpKernels[shape.form()], GridOf(shape, blocks * router.experts_per_row, 1, rows),
      {
          .shape = shape,
          .input = {.normed = input},
          .rows = rows,
          .blocks = blocks,
          .gate_and_up = {WeightsOf(experts.gate, experts.width, shape),
                          WeightsOf(experts.up, experts.width, shape)},
          .activation = experts.activation,
          .out = static_cast<half*>(out),
          .ahead =
              ReadAhead::InSlots(launcher, blocks, pairs, experts.down.offset_bytes, down_bytes),
          .slots = experts.slots,
          .router = router,
          .biases = {experts.gate.biases, experts.up.biases},
          .bias_stride = experts.gate.bias_stride,
          .scales = {experts.gate.scales, experts.up.scales},
      });
}

void MoeDownGemv(Launcher& launcher, int rows, const Operand& input, const RouterLogits& router,
                 const Experts& experts, const SharedProducts& shared, const Sum& sum) {
  const int hidden = sum.rows.width;
  const Matrix& shared_down = shared.ffn.down;
  const GemvShape shape =
      DownShape(launcher, rows, hidden, router.experts_per_row, experts, shared_down).value();
  const int blocks = DivideUp(hidden, shape.block_rows[0]);
  const GemvWeights routed = WeightsOf(experts.down, hidden, shape);
  launcher.Launch(
      kMoeDownKernels[shape.form()], GridOf(shape, blocks, rows),
      {
          .shape = shape,
          .input = InputOf(input),
          .down = {routed, shared_down.rows > 0 ? GemvWeights::Of(shared_down, shape) : routed},
          .slots = experts.slots,
          .router = router,
          .sum = sum,
          .biases = experts.down.biases,
          .bias_stride = experts.down.bias_stride,
          .scales = experts.down.scales,
          .ahead = ReadAhead::ByLastWave(launcher, blocks * rows),
          .shared_products = shared.products,
          .shared_activation = shared.ffn.activation,
          .is_shared_gated = shared.ffn.output_gate != nullptr,
      });
}

}  // namespace yoke::cuda

#include <algorithm>
#include <array>

#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/gemv.h"
#include "kernels/cuda/gemm/gemv_block.cuh"
#include "kernels/cuda/gemm/wide_gemv.h"
#include "kernels/cuda/moe/block_top_k.cuh"
#include "kernels/cuda/read_ahead.cuh"
#include "kernels/history.h"

namespace yoke::cuda {
//TRACE{
int trace_count = 0; char trace_names[64][80];
int Traced(const char* name, const GemvShape& s, dim3 grid) {
  if (!Tune("TRACE", 0) || trace_count >= 64 || !Tune("DECODING", 0)) return -1;
  snprintf(trace_names[trace_count], 80, "%-5s %3dx%-5d b%-4d %3dK", name, s.block_rows[0], s.groups * 32, grid.x * grid.y * grid.z, s.shared_bytes >> 10);
  return trace_count++;
}
void DumpTrace() {
  static unsigned long long t[64][2][8];
  cudaMemcpyFromSymbol(t, trace, sizeof(t));
  for (int i = Tune("FROM", 10); i < trace_count && i < Tune("TO", 20); ++i) {
    printf("%-28s", trace_names[i]);
    const long long base = std::max(t[i - 1][0][6], t[i - 1][1][6]);
    for (int b = 0; b < 2; ++b) {
      for (int j = 0; j < 7; ++j) printf(" %5.1f", ((long long)t[i][b][j] - base) / 1e3);
      printf(" |");
    }
    printf("\n");
  }
  trace_count = 0;
}
//TRACE}
namespace {

static_assert(BlockTopK::kThreads == kGemvThreads);

struct GemvArgs {
  GemvShape shape;
  GemvInput input;
  int rows;
  int64_t batch_stride_bytes;
  bool keep;
  ReadAhead ahead;
  int first_block[kMaxGemvMatrices];
  Rows outs[kMaxGemvMatrices];
  GemvWeights matrices[kMaxGemvMatrices];
  int trace; //TRACE
};

// The grid is (blocks of each matrix in turn, blocks of input rows, the matrices of a batched GEMV).
template <bool kMany>
__global__ void __launch_bounds__(kGemvThreads, 2) GemvKernel(const __grid_constant__ GemvArgs args) {
  STAMP(args.trace, 0)
  FetchArguments(args);
  int matrix = 0;
#pragma unroll
  for (int i = 1; i < kMaxGemvMatrices; ++i) matrix += blockIdx.x >= args.first_block[i];
  const int inputs = kMany ? args.shape.inputs : 1;
  const int first_input = blockIdx.y * inputs;
  StagedInput<kMany> input(args.shape, args.input, blockIdx.z * args.rows + first_input,
                           kMany ? min(inputs, args.rows - first_input) : 1);
  GemvWeights weights = args.matrices[matrix];
  weights.address += blockIdx.z * args.batch_stride_bytes;
  GemvBlock<kMany> block(args.shape, weights, blockIdx.x - args.first_block[matrix]);
  block.RequestWeights();
  const SumElement out(args.outs[matrix], first_input + block.own_input(), blockIdx.z * weights.rows + block.own_row());
  const float scale = weights.scale;

  STAMP(args.trace, 1)
  AwaitPrevious();
  STAMP(args.trace, 2)
  input.Load();
  AllowNext();
  STAMP(args.trace, 3)
  block.AwaitWeights();
  STAMP(args.trace, 4)
  args.ahead.Start();
  block.Multiply(input);
  STAMP(args.trace, 5)
  if (block.has_result(input)) out.Add(block.Result(0) * input.scale(block.own_input()) * scale, args.keep);
  STAMP(args.trace, 6)
}

struct GatedArgs {
  GemvShape shape;
  GemvInput input;
  int rows;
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
  int trace; //TRACE
};

// The grid is (blocks, a row's experts, blocks of input rows).
template <bool kMany>
__global__ void __launch_bounds__(kGemvThreads, 2) GateUpKernel(const __grid_constant__ GatedArgs args) {
  __shared__ int expert;
  __shared__ const std::byte* slot;
  STAMP(args.trace, 0)
  FetchArguments(args);
  const bool is_routed = !kMany && args.slots != nullptr;
  const int inputs = kMany ? args.shape.inputs : 1;
  const int first_input = blockIdx.z * inputs;
  StagedInput<kMany> input(args.shape, args.input, first_input, kMany ? min(inputs, args.rows - first_input) : 1);
  GemvBlock<kMany> block(args.shape, args.gate_and_up[GemvBlock<kMany>::IsLastBranch(args.shape)], blockIdx.x, 2);
  const int pair = (first_input + block.own_input()) * gridDim.y + blockIdx.y;
  half* out = ComputedNow(args.out + pair * args.gate_and_up[0].rows + block.own_row());
  float2 scales = {args.gate_and_up[0].scale, args.gate_and_up[1].scale};
  float2 biases = {};
  if (is_routed) {
    // The previous kernel is the router, so here it is the input that is known early.
    const BlockTopK top_k(args.router.experts);
    const int own = max(top_k.expert(), 0);
    const float* logit = ComputedNow(args.router.logits + blockIdx.z * args.router.experts + own);
    input.Load();
    STAMP(args.trace, 1)
    AwaitPrevious();
    STAMP(args.trace, 2)
    const std::byte* own_slot = args.slots[own];
    if (top_k.Rank(*logit, blockIdx.y + 1) == blockIdx.y) expert = own, slot = own_slot;
    __syncthreads();
    STAMP(args.trace, 3)
    if (slot == nullptr) return;
    block.RequestWeights(slot);
    if (args.scales[0] != nullptr) scales.x = args.scales[0][expert];
    if (args.scales[1] != nullptr) scales.y = args.scales[1][expert];
    if (args.biases[0] != nullptr && block.has_result(input)) {
      const int index = expert * args.bias_stride + block.own_row();
      biases = {args.biases[0][index], args.biases[1][index]};
    }
  } else {
    block.RequestWeights();
    AwaitPrevious();
    input.Load();
  }
  AllowNext();
  block.AwaitWeights();
  STAMP(args.trace, 4)
  args.ahead.Start(is_routed ? slot : nullptr);
  block.Multiply(input);
  STAMP(args.trace, 5)
  if (!block.has_result(input)) return;
  const float scale = input.scale(block.own_input());
  *out = __float2half(Saturate(Gated(fmaf(block.Result(0) * scale, scales.x, biases.x),
                                     fmaf(block.Result(1) * scale, scales.y, biases.y), args.activation)));
  STAMP(args.trace, 6)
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
  int trace; //TRACE
};

// The router's launch has left its products, so they are known early.
YOKE_DEVICE void StageSharedExpert(const DownArgs& args, const StagedInput<false>& input) {
  const int pieces = 4 * args.shape.groups;
  const float* products = RowOf(args.shared_products, blockIdx.y);
#pragma unroll 1
  for (int piece = threadIdx.x; piece - Lane() < pieces; piece += kGemvThreads) {
    const int read = min(piece, pieces - 1);
    const Piece values = Piece::At(products, read).Map(
        [&](float gate, float up) { return Gated(gate, up, args.shared_activation); }, Piece::At(products, pieces + read));
    input.Store(values, input.vectors() * pieces + piece, piece < pieces);
  }
}

// The grid is (blocks, input rows).
__global__ void __launch_bounds__(kGemvThreads, 2) MoeDownKernel(const __grid_constant__ DownArgs args) {
  __shared__ const std::byte* slots[kMaxExpertsPerRow];
  __shared__ float logits[kMaxExpertsPerRow];
  __shared__ int experts[kMaxExpertsPerRow];
  __shared__ float weights[kMaxExpertsPerRow];
  STAMP(args.trace, 0)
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
  GemvBlock<false> block(args.shape, args.down[GemvBlock<false>::IsLastBranch(args.shape)], blockIdx.x, branches);
  const bool is_shared = block.branch() == count;
  const int choice = min(block.branch(), count - 1);
  block.RequestWeights(is_shared ? nullptr : slots[choice], is_shared || slots[choice] != nullptr);

  const float weight = args.sum.scale * SoftmaxOfChosen(logits[min(Lane(), count - 1)], count);
  if (threadIdx.x < count) weights[threadIdx.x] = weight;
  float factor = __shfl_sync(kAllLanes, weight, choice);
  if (is_shared) {
    const float* gate = RowOf(args.shared_products, blockIdx.y) + 2 * kGroupWeights * args.shape.groups;
    factor = args.down[1].scale * (args.is_shared_gated ? Sigmoid(*gate) : 1);
  } else if (args.scales != nullptr) {
    factor *= args.scales[experts[choice]];
  }
  if (branches > count) StageSharedExpert(args, input);
  const SumElement out(args.sum.rows, blockIdx.y, block.own_row());

  STAMP(args.trace, 1)
  AwaitPrevious();
  STAMP(args.trace, 2)
  input.Load();
  AllowNext();
  STAMP(args.trace, 3)
  block.AwaitWeights();
  STAMP(args.trace, 4)
  args.ahead.Start();
  block.Multiply(input, block.branch(), factor);
  STAMP(args.trace, 5)
  if (!block.has_result(input)) return;
  float sum = block.Result(0, branches);
#pragma unroll 1
  for (int i = 0; args.biases != nullptr && i < count; ++i) {
    if (slots[i] != nullptr) sum += weights[i] * args.biases[experts[i] * args.bias_stride + block.own_row()];
  }
  out.Add(sum, args.sum.keep);
  STAMP(args.trace, 6)
}

GemvWeights WeightsOf(const Matrix& matrix, int block_rows) {
  return {reinterpret_cast<int64_t>(matrix.data), matrix.rows, block_rows, matrix.type, PlaneWidthsOf(matrix.type), matrix.scale};
}

GemvWeights WeightsOf(const ExpertPart& part, int rows, int block_rows) {
  return {part.offset_bytes, rows, block_rows, part.type, PlaneWidthsOf(part.type), 1};
}

GemvInput InputOf(const Operand& operand) { return {.halves = static_cast<const half*>(operand.data)}; }

Grid GridOf(const GemvShape& shape, int x, int y, int z = 1) {
  return {dim3(x, y, z), kGemvThreads, shape.shared_bytes, Cache::kSmallest};
}

// Each matrix's results follow the one before's, but those of the second and later ones start at
// `others` if that is set.
bool LaunchGemv(Launcher& launcher, int rows, const GemvInput& input, std::span<const Matrix> matrices, Sum sum,
                bool is_batched = false, Rows others = {}) {
  if (TakesWideGemv(matrices) && others.data == nullptr) {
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
  const std::optional<GemvShape> shape = ChooseGemvShape({matrices, true, 1, inputs, inputs, copies * batch}, launcher.traits());
  if (!shape) return false;
  GemvArgs args = {*shape, input, rows, stride_bytes, sum.keep};
  int blocks = 0;
  for (size_t i = 0; i < kMaxGemvMatrices; ++i) {
    args.first_block[i] = blocks;
    if (i >= matrices.size()) continue;
    if (i == 1 && others.data != nullptr) sum.rows = others;
    args.outs[i] = sum.rows;
    args.matrices[i] = WeightsOf(matrices[i], shape->block_rows[i]);
    args.matrices[i].scale *= sum.scale;
    blocks += DivideUp(matrices[i].rows, shape->block_rows[i]);
    sum.rows.data += matrices[i].rows;
  }
  args.ahead = ReadAhead::ByLastWave(launcher, blocks * copies * batch);
  args.trace = Traced("gemv", *shape, dim3(blocks, copies)); //TRACE
  launcher.Launch(inputs > 1 ? GemvKernel<true> : GemvKernel<false>, GridOf(*shape, blocks, copies, batch), args);
  return true;
}

std::optional<GemvShape> UpShape(const Launcher& launcher, int pairs, int hidden, const Experts& experts) {
  const std::array<Matrix, 2> matrices = {{{nullptr, experts.gate.type, experts.width, hidden},
                                           {nullptr, experts.up.type, experts.width, hidden}}};
  return ChooseGemvShape({.matrices = matrices, .branches = 2, .copies = pairs}, launcher.traits());
}

// `shared` may have no rows.
std::optional<GemvShape> DownShape(const Launcher& launcher, int rows, int hidden, int experts_per_row,
                                   const Experts& experts, const Matrix& shared = {}) {
  const Matrix routed = {nullptr, experts.down.type, hidden, experts.width};
  const int branches = experts_per_row + (shared.rows > 0);
  const std::array matrices = {routed, shared.rows > 0 ? shared : routed};
  return ChooseGemvShape({.matrices = matrices, .branches = branches, .vectors = branches, .copies = rows}, launcher.traits());
}

}  // namespace

bool TakesWideGemv(std::span<const Matrix> matrices) {
  const auto suits = [](const Matrix& m) { return IsFloat(m.type) && m.rows <= kFewOutputs; };
  return std::ranges::all_of(matrices, suits) && !FitsEveryCard(matrices.first(std::min<size_t>(matrices.size(), kMaxGemvMatrices)));
}

bool NormGemv(Launcher& launcher, int rows, const Normed& input, std::span<const Matrix> matrices, Rows out) {
  return LaunchGemv(launcher, rows, {.normed = input}, matrices, {.rows = out, .keep = false});
}

bool Gemv(Launcher& launcher, int rows, const Operand& input, const Matrix& matrix, const Sum& sum) {
  return LaunchGemv(launcher, rows, InputOf(input), {&matrix, 1}, sum);
}

bool BatchedGemv(Launcher& launcher, int rows, const Operand& first, std::span<const Matrix> matrices, Rows out) {
  return LaunchGemv(launcher, rows, InputOf(first), matrices, {.rows = out, .keep = false}, true);
}

bool GateUpGemv(Launcher& launcher, int rows, const Normed& input, const Matrix& gate,
                const Matrix& up, const SwiGluForm& activation, void* out) {
  const std::array matrices = {gate, up};
  const int inputs = ChooseGemvInputs(matrices, rows);
  const int copies = DivideUp(rows, inputs);
  const std::optional<GemvShape> shape = ChooseGemvShape({matrices, false, 2, inputs, inputs, copies}, launcher.traits());
  if (!shape) return false;
  const int block_rows = shape->block_rows[0];
  const int blocks = DivideUp(gate.rows, block_rows);
  launcher.Launch(inputs > 1 ? GateUpKernel<true> : GateUpKernel<false>, GridOf(*shape, blocks, 1, copies),
                  {.shape = *shape,
                   .input = {.normed = input},
                   .rows = rows,
                   .gate_and_up = {WeightsOf(gate, block_rows), WeightsOf(up, block_rows)},
                   .activation = activation,
                   .out = static_cast<half*>(out),
                   .ahead = ReadAhead::ByLastWave(launcher, blocks * copies),
                   .trace = -1, //TRACE
                  });
  return true;
}

bool GemvFitsExperts(const Launcher& launcher, int hidden, int experts_per_row, const Experts& experts) {
  return UpShape(launcher, 1, hidden, experts) && DownShape(launcher, 1, hidden, experts_per_row, experts);
}

bool RouterAndSharedGemv(Launcher& launcher, int rows, const Normed& input, const Router& router,
                         const Experts& experts, const SharedProducts& shared, Rows logits) {
  const SharedFfn& ffn = shared.ffn;
  const int hidden = input.rows.width;
  const Matrix output_gate = {reinterpret_cast<const std::byte*>(ffn.output_gate), WeightType::kF32, 1, hidden};
  const std::array all = {router.logits, ffn.gate, ffn.up, output_gate};
  const auto matrices = std::span(all).first(ffn.output_gate != nullptr ? 4 : 3);
  // Every rank must sum the router's rows in one order, whether it has a shared expert or not.
  return ffn.down.columns == experts.width && FitsEveryCard(matrices) &&
         DownShape(launcher, 1, hidden, router.rule.top_k, experts, ffn.down) &&
         LaunchGemv(launcher, rows, {.normed = input}, matrices, {logits, false}, false, shared.products);
}

void MoeGateUpGemv(Launcher& launcher, int rows, const Normed& input, const RouterLogits& router,
                   const Experts& experts, void* out) {
  const int pairs = rows * router.experts_per_row;
  const GemvShape shape = UpShape(launcher, pairs, input.rows.width, experts).value();
  const int block_rows = shape.block_rows[0];
  const int blocks = DivideUp(experts.width, block_rows);
  const int64_t down_bytes = input.rows.width * WeightBytes(experts.down.type, experts.width);
  launcher.Launch(GateUpKernel<false>, GridOf(shape, blocks, router.experts_per_row, rows),
                  {.shape = shape,
                   .input = {.normed = input},
                   .rows = rows,
                   .gate_and_up = {WeightsOf(experts.gate, experts.width, block_rows),
                                   WeightsOf(experts.up, experts.width, block_rows)},
                   .activation = experts.activation,
                   .out = static_cast<half*>(out),
                   .ahead = ReadAhead::InSlots(launcher, blocks, pairs, experts.down.offset_bytes, down_bytes),
                   .slots = experts.slots,
                   .router = router,
                   .biases = {experts.gate.biases, experts.up.biases},
                   .bias_stride = experts.gate.bias_stride,
                   .scales = {experts.gate.scales, experts.up.scales},
                   .trace = Traced("up", shape, dim3(blocks, pairs)), //TRACE
                  });
}

void MoeDownGemv(Launcher& launcher, int rows, const Operand& input, const RouterLogits& router,
                 const Experts& experts, const SharedProducts& shared, const Sum& sum) {
  const int hidden = sum.rows.width;
  const Matrix& shared_down = shared.ffn.down;
  const GemvShape shape = DownShape(launcher, rows, hidden, router.experts_per_row, experts, shared_down).value();
  const int block_rows = shape.block_rows[0];
  const int blocks = DivideUp(hidden, block_rows);
  const GemvWeights routed = WeightsOf(experts.down, hidden, block_rows);
  launcher.Launch(MoeDownKernel, GridOf(shape, blocks, rows),
                  {.shape = shape,
                   .input = InputOf(input),
                   .down = {routed, shared_down.rows > 0 ? WeightsOf(shared_down, block_rows) : routed},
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
                   .trace = Traced("down", shape, dim3(blocks, rows)), //TRACE
                  });
}

}  // namespace yoke::cuda

#include "kernels/cuda/cuda_ops.h"

#include <algorithm>
#include <utility>

#include "common/base/arithmetic.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/entries.h"
#include "kernels/cuda/attention/patch_attention.h"
#include "kernels/cuda/gemm/repack.h"
#include "kernels/cuda/moe/mail.h"
#include "kernels/cuda/moe/routing.h"
#include "kernels/cuda/recurrence/delta_chunks.h"
#include "kernels/cuda/recurrence/delta_window.h"
#include "kernels/cuda/row_ops.h"
#include "kernels/cuda/rowwise.h"
#include "kernels/cuda/sampling/sampling.h"
#include "kernels/rowwise/row_op.h"

namespace yoke::cuda {
namespace {

// The matrix-vector kernels read the weights again for each row, so tensor cores soon win.
constexpr int kMatVecRows = 4;
static_assert(kMatVecRows <= kMostRowsWithoutWaves);
// A router is small enough to be read again and again from the cache.
constexpr int kMatVecRouterRows = 64;
// Tiles suit an expert that gets this many times the mean number of rows.
constexpr int kPopularity = 4;

// A launch has one shape for all of its matrices, which a float matrix would shrink for the others.
std::span<const Matrix> FirstAlike(std::span<const Matrix> matrices) {
  size_t count = 1;
  while (count < std::min<size_t>(matrices.size(), kMaxMatVecMatrices) &&
         IsFloat(matrices[count].type) == IsFloat(matrices[0].type)) {
    ++count;
  }
  return matrices.first(count);
}

// Tensor cores win from the second row on if the matrices are large or tall, but few outputs would
// give them too few blocks.
bool SuitsMatVec(int rows, std::span<const Matrix> matrices) {
  constexpr int kTall = 8;
  constexpr int64_t kMostRereadBytes = 12 * kMib;
  if (rows == 1) return true;
  int outputs = 0;
  int64_t bytes = 0;
  for (const Matrix& matrix : matrices) {
    outputs += matrix.rows;
    bytes += matrix.rows * WeightBytes(matrix.type, matrix.columns);
  }
  if (rows > kMatVecRows) return rows <= kFewOutputs / outputs && TakesWideMatVec(matrices);
  return outputs <= kFewOutputs ||
         (outputs < kTall * matrices[0].columns && (rows - 1) * bytes <= kMostRereadBytes);
}

}  // namespace

absl::Status CudaOps::Reserve(const OpLimits& limits) {
  reserved_limits_ = limits;
  ASSIGN_OR_RETURN(reserved_, Allocate(CudaScratchBytes(limits)));
  WorkIn(nullptr, limits);
  return absl::OkStatus();
}

void CudaOps::WorkIn(std::byte* memory, const OpLimits& limits) {
  layout_ = CudaScratchLayout(memory != nullptr ? limits : reserved_limits_);
  scratch_ = memory != nullptr ? memory : reserved_.get();
}

void CudaOps::UseQueue(int queue) {
  queue_.Use(queue);
  WorkIn(nullptr, {});
  if (queue == 1) WorkIn(Scratch<std::byte>(layout_.side), SideLimits(reserved_limits_));
}

void CudaOps::Embed(const Batch& batch, const TokenTable& tokens, const Matrix& table,
                    int first_token, float scale, Rows out) {
  cuda::Embed(queue_, batch, tokens, table, first_token, scale, out);
}

void CudaOps::Project(int rows, const Normed& input, std::span<const Matrix> matrices, Rows out) {
  while (!matrices.empty()) {
    const std::span<const Matrix> alike = FirstAlike(matrices);
    if (!SuitsMatVec(rows, alike) || !MatVecProject(queue_, rows, input, alike, out)) break;
    for (const Matrix& matrix : alike) out.data += matrix.rows;
    matrices = matrices.subspan(alike.size());
  }
  if (matrices.empty()) return;
  Normalise(queue_, rows, input, Scratch(layout_.normed));
  int column = 0;
  for (const Matrix& matrix : matrices) {
    MatMul(queue_, {.input = Scratch(layout_.normed),
                    .rows = rows,
                    .matrix = matrix,
                    .out = {.data = out.data + column, .row_stride = out.width},
                    .shares_input = column > 0});
    column += matrix.rows;
  }
}

void CudaOps::ProjectInto(int rows, const Operand& input, const Matrix& matrix, const Sum& sum) {
  if (SuitsMatVec(rows, {&matrix, 1}) && MatVecProjectInto(queue_, rows, input, matrix, sum))
    return;
  MatMul(queue_, {.input = input.data,
                  .rows = rows,
                  .matrix = matrix,
                  .out = {sum.rows.data, sum.rows.width, Epilogue::kSum, sum.keep, sum.scale}});
}

void CudaOps::ProjectEach(int rows, const Operand& first, std::span<const Matrix> matrices,
                          Rows out) {
  for (Operand input = first; !matrices.empty();) {
    std::span<const Matrix> done = FirstAlike(matrices);
    if (!SuitsMatVec(rows, done) || !MatVecProjectEach(queue_, rows, input, done, out)) {
      done = done.first(1);
      ProjectInto(rows, input, done[0], {out, false});
    }
    for (const Matrix& matrix : done) out.data += matrix.rows;
    input.data = static_cast<uint16_t*>(input.data) + std::ssize(done) * rows * input.width;
    matrices = matrices.subspan(done.size());
  }
}

Operand CudaOps::Attend(const Batch& batch, Rows qkv, const Attention& attention,
                        const KvLayer& kv) {
  const AttentionProblem problem = {qkv, attention, kv, batch.places, Scratch(layout_.attended)};
  auto* split_results = Scratch<float>(layout_.split_results);
  auto* split_counts = Scratch<int32_t>(layout_.split_counts);
  if (batch.window_marks != nullptr) {
    AttendWindow(queue_, problem, batch.rows, split_results, split_counts);
  } else if (batch.single_rows > 0) {
    AttendSingleRows(queue_, problem, batch.single_rows, split_results, split_counts);
  }
  if (!batch.runs.empty()) {
    // The feed-forward block's large buffers lie idle, one after the other.
    AttendRuns(queue_, problem, batch.runs,
               {Scratch<std::byte>(layout_.gated), Scratch<std::byte>(layout_.router_logits)});
  }
  return {problem.out, attention.heads * attention.head_width};
}

void CudaOps::Apply(const Batch& batch, const RowOp& op) { cuda::Apply(queue_, batch, op); }

Operand CudaOps::NewOperand(int width) { return {Scratch(layout_.attended), width}; }

void CudaOps::Recur(const Batch& batch, const DeltaRule& rule) {
  if (batch.window_marks != nullptr) return RecurOverWindow(queue_, batch, rule);
  if (batch.single_rows > 0) {
    Apply({.rows = batch.single_rows, .places = batch.places}, rowwise::StepDelta{rule});
  }
  RecurOverRuns(queue_, batch, rule, Scratch<std::byte>(layout_.delta_chunks));
}

Selection CudaOps::Select(const Batch& batch, const IndexSearch& search) {
  auto* chosen = Scratch<int32_t>(layout_.chosen);
  cuda::Select(queue_, batch, search,
               {chosen, Scratch<float>(layout_.index_scores), layout_.index_score_count,
                reserved_limits_.index_entries});
  return {chosen, search.count, search.keys.ratio};
}

void CudaOps::AttendEntries(const Batch& batch, const EntryAttention& attention) {
  cuda::AttendEntries(queue_, batch, attention, Scratch<float>(layout_.gathered));
}

Operand CudaOps::AttendPatches(const PatchHeads& heads, int first, int rows) {
  const Operand out = NewOperand(heads.count * heads.width);
  cuda::AttendPatches(queue_, heads, first, rows, out.data);
  return out;
}

// Two passes, so that kernels are compiled for each format and not for each pair of formats.
void CudaOps::GatedProduct(MatMulProblem gate, MatMulProblem up, const SwiGluForm& activation) {
  gate.out.data = up.out.data = Scratch(layout_.gated);
  gate.out.row_stride = up.out.row_stride = gate.matrix.rows;
  gate.out.epilogue = Epilogue::kHalves;
  up.out.epilogue = Epilogue::kGate;
  up.out.activation = activation;
  up.shares_input = true;
  MatMul(queue_, gate);
  MatMul(queue_, up);
}

Operand CudaOps::GatedUp(int rows, const Normed& input, const Matrix& gate, const Matrix& up,
                         float limit) {
  const Operand out = {Scratch(layout_.gated), gate.rows};
  if (rows <= kMatVecRows && MatVecGatedUp(queue_, rows, input, gate, up, limit, out.data))
    return out;
  void* normed = Scratch(layout_.normed);
  Normalise(queue_, rows, input, normed);
  GatedProduct({.input = normed, .rows = rows, .matrix = gate},
               {.input = normed, .rows = rows, .matrix = up}, {limit});
  return out;
}

Routing CudaOps::Route(const Batch& batch, const Normed& input, const Router& router) {
  const Routing routing = {
      {Scratch(layout_.normed), input.rows.width}, router.logits.rows, router.rule.top_k};
  const Rows logits = {Scratch<float>(layout_.router_logits), routing.experts};
  unnormalised_ = input;
  is_grouped_ = false;
  if (batch.rows > kMatVecRouterRows ||
      !MatVecProject(queue_, batch.rows, input, {&router.logits, 1}, logits)) {
    unnormalised_.reset();
    Normalise(queue_, batch.rows, input, routing.input.data);
    RouterProduct(queue_, batch.rows, routing.input.data, router.logits, logits.data);
  }
  if (router.logit_bias != nullptr) Apply(batch, rowwise::AddBiases{logits, router.logit_bias});
  if (router.rule.score != RouterScore::kSoftmax) {
    Apply(batch, rowwise::Rescore{logits, router.rule, router.selection});
  }
  return routing;
}

bool CudaOps::UsesMatVec(const Batch& batch, const Routing& routing, const Experts& experts) const {
  return batch.rows <= kMatVecRows && unnormalised_ &&
         MatVecFitsExperts(queue_, routing.input.width, routing.experts_per_row, experts);
}

RouterLogits CudaOps::LogitsOf(const Routing& routing) const {
  return {Scratch<float>(layout_.router_logits), routing.experts, routing.experts_per_row};
}

PairsByExpert CudaOps::PairsOf(const Batch& batch, const Routing& routing) const {
  return {.counts = Scratch<int32_t>(layout_.expert_counts),
          .pairs = Scratch<int32_t>(layout_.expert_pairs),
          .tiles = Scratch<ExpertTile>(layout_.tiles),
          .experts = routing.experts,
          .experts_per_row = routing.experts_per_row,
          .rows = batch.rows,
          .tile_rows =
              ChooseTileRows(kPopularity * batch.rows * routing.experts_per_row / routing.experts)};
}

MatMulProblem CudaOps::GroupedProduct(const Batch& batch, const Routing& routing,
                                      const Experts& experts, const ExpertPart& part,
                                      const Operand& input, int width) const {
  return {.input = input.data,
          .matrix = {nullptr, part.type, width, input.width},
          .slots = experts.slots,
          .slot_offset_bytes = part.offset_bytes,
          .first_expert = experts.first,
          .end_expert = experts.end,
          .bias_stride = part.bias_stride,
          .groups = PairsOf(batch, routing),
          .pairs_per_input_row = input.data == routing.input.data ? routing.experts_per_row : 1,
          .out = {.biases = part.biases}};
}

Operand CudaOps::ExpertsUp(const Batch& batch, const Routing& routing, const Experts& experts) {
  const Operand out = {Scratch(layout_.gated), experts.width};
  if (unnormalised_) {
    if (UsesMatVec(batch, routing, experts)) {
      MatVecExpertsUp(queue_, batch.rows, *unnormalised_, LogitsOf(routing), experts, out.data);
      return out;
    }
    Normalise(queue_, batch.rows, *std::exchange(unnormalised_, {}), routing.input.data);
  }
  if (!std::exchange(is_grouped_, true)) {
    GroupByExpert(queue_, batch.places, LogitsOf(routing).logits, Scratch(layout_.choices),
                  PairsOf(batch, routing));
  }
  GatedProduct(GroupedProduct(batch, routing, experts, experts.gate, routing.input, experts.width),
               GroupedProduct(batch, routing, experts, experts.up, routing.input, experts.width),
               experts.activation);
  return out;
}

void CudaOps::ExpertsDown(const Batch& batch, const Routing& routing, const Operand& input,
                          const Experts& experts, const Sum& sum) {
  if (UsesMatVec(batch, routing, experts)) {
    MatVecExpertsDown(queue_, batch.rows, input, LogitsOf(routing), experts, sum);
    return;
  }
  MatMulProblem down = GroupedProduct(batch, routing, experts, experts.down, input, sum.rows.width);
  down.out.data = Scratch(layout_.expert_outputs);
  down.out.row_stride = sum.rows.width;
  down.out.epilogue = Epilogue::kScaledQuads;
  down.out.exponents = Scratch<uint8_t>(layout_.expert_exponents);
  MatMul(queue_, down);
  SumExperts(queue_, batch.rows, routing.experts_per_row, Scratch(layout_.choices), experts,
             down.out, sum);
}

void CudaOps::FetchExperts(std::span<const Fetch> fetches, const Experts& shape, int hidden) {
  cuda::FetchExperts(queue_, fetches, shape, hidden);
}

void CudaOps::AskForExperts(const Batch& batch, const Normed& input, const Routing& routing,
                            const Experts& experts, const Mail& mail) {
  cuda::AskForExperts(queue_, batch, input, LogitsOf(routing), experts, mail,
                      Scratch(layout_.mail));
}

void CudaOps::AddHostExperts(int rows, const Mail& mail, float scale, Rows sum) {
  cuda::AddHostExperts(queue_, rows, mail, scale, sum, Scratch(layout_.mail));
}

void CudaOps::PickRows(int rows, const int32_t* indices, Rows input, Rows out) {
  cuda::PickRows(queue_, rows, indices, input, out);
}

void CudaOps::Sample(int rows, const RowPlace* places, Rows logits, const TokenTable& tokens,
                     const Sampling* sampling, SampledToken* out) {
  cuda::Sample(queue_, rows,
               {places, logits, tokens, sampling, out, Scratch<int32_t>(layout_.occurrences),
                Scratch(layout_.slices)});
}

void CudaOps::AppendTokens(int rows, const RowPlace* places, const SampledToken* sampled,
                           const TokenTable& tokens) {
  cuda::AppendTokens(queue_, rows, places, sampled, tokens);
}

}  // namespace yoke::cuda

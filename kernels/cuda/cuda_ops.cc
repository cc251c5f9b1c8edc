#include "kernels/cuda/cuda_ops.h"

#include <algorithm>
#include <utility>

#include "common/base/arithmetic.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/sparse_attention.h"
#include "kernels/cuda/attention/vision_attention.h"
#include "kernels/cuda/gemm/repack.h"
#include "kernels/cuda/moe/miss_request.h"
#include "kernels/cuda/moe/routing.h"
#include "kernels/cuda/recurrence/delta_net_step.h"
#include "kernels/cuda/recurrence/delta_rule_chunked.h"
#include "kernels/cuda/recurrence/delta_rule_recurrent.h"
#include "kernels/cuda/residual/gated_streams.h"
#include "kernels/cuda/row_ops.h"
#include "kernels/cuda/rowwise.h"
#include "kernels/cuda/sampling/sampling.h"
#include "kernels/rowwise/row_op.h"

namespace yoke::cuda {
namespace {

// The GEMV's time grows with its rows, so tensor cores soon win.
constexpr int kGemvRows = 4;
constexpr int kFewOutputsRows = 16;
static_assert(kGemvRows <= kMostRowsWithoutWaves);
// A router is small enough to be read again and again from the cache.
constexpr int kGemvRouterRows = 64;

std::span<const Matrix> FirstLaunchOf(std::span<const Matrix> matrices) {
  return matrices.first(std::min<size_t>(matrices.size(), kMaxGemvMatrices));
}

// The first matrices that one launch can take as a batch.
std::span<const Matrix> FirstEvenlySpaced(std::span<const Matrix> matrices) {
  const auto follows = [&](size_t i) {
    return matrices[i].type == matrices[0].type && matrices[i].rows == matrices[0].rows &&
           matrices[i].scale == matrices[0].scale &&
           matrices[i].data - matrices[i - 1].data == matrices[1].data - matrices[0].data;
  };
  size_t count = 1;
  while (count < matrices.size() && follows(count)) ++count;
  return matrices.first(count);
}

// Few outputs would give tensor cores too few blocks.
bool SuitsGemv(int rows, std::span<const Matrix> matrices) {
  int outputs = 0;
  for (const Matrix& matrix : matrices) outputs += matrix.rows;
  if (TakesWideGemv(matrices)) return rows <= std::max(kGemvRows, kFewOutputs / outputs);
  return rows <= (outputs <= kFewOutputs ? kFewOutputsRows : kGemvRows);
}

}  // namespace

absl::Status CudaOps::Reserve(const OpLimits& limits) {
  reserved_limits_ = limits;
  ASSIGN_OR_RETURN(reserved_, Allocate(CudaScratchBytes(limits)));
  UseScratch(nullptr, limits);
  return absl::OkStatus();
}

void CudaOps::UseScratch(std::byte* memory, const OpLimits& limits) {
  layout_ = {memory != nullptr ? limits : reserved_limits_};
  scratch_ = memory != nullptr ? memory : reserved_.get();
}

void CudaOps::Embed(const Batch& batch, const TokenTable& tokens, const Matrix& table,
                    int first_token, float scale, Rows out) {
  cuda::Embed(launcher_, batch, tokens, table, first_token, scale * table.scale, out);
}

void CudaOps::NormGemm(int rows, const Normed& input, std::span<const Matrix> matrices, Rows out) {
  while (!matrices.empty()) {
    const std::span<const Matrix> alike = FirstLaunchOf(matrices);
    if (!SuitsGemv(rows, alike) || !NormGemv(launcher_, rows, input, alike, out)) break;
    for (const Matrix& matrix : alike) out.data += matrix.rows;
    matrices = matrices.subspan(alike.size());
  }
  if (matrices.empty()) return;
  Normalise(launcher_, rows, input, Scratch(layout_.normed));
  GemmProblem problem = DenseGemm(rows, Scratch(layout_.normed));
  problem.out = {out.data, out.width};
  LaunchGemms(launcher_, problem, matrices);
}

GemmProblem CudaOps::DenseGemm(int rows, const void* input, const Matrix& matrix) const {
  return {.input = input,
          .rows = rows,
          .matrix = matrix,
          .split_sums = std::span(Scratch<float>(layout_.expert_outputs), layout_.split_sum_count)};
}

void CudaOps::Gemm(int rows, const Operand& input, const Matrix& matrix, const Sum& sum) {
  if (SuitsGemv(rows, {&matrix, 1}) && Gemv(launcher_, rows, input, matrix, sum)) return;
  GemmProblem problem = DenseGemm(rows, input.data, matrix);
  problem.out = {sum.rows.data, sum.rows.width, Epilogue::kSum, sum.keep, sum.scale};
  LaunchGemm(launcher_, problem);
}

void CudaOps::BatchedGemm(int rows, const Operand& first, std::span<const Matrix> matrices,
                          Rows out) {
  for (Operand input = first; !matrices.empty();) {
    const std::span<const Matrix> done = FirstEvenlySpaced(matrices);
    if (!SuitsGemv(rows, done) || !BatchedGemv(launcher_, rows, input, done, out)) {
      LaunchGemm(launcher_,
                 {.input = input.data,
                  .rows = rows,
                  .matrix = done[0],
                  .batch = static_cast<int>(done.size()),
                  .batch_stride_bytes = done[done.size() > 1 ? 1 : 0].data - done[0].data,
                  .out = {out.data, out.width}});
    }
    for (const Matrix& matrix : done) out.data += matrix.rows;
    input.data = static_cast<uint16_t*>(input.data) + std::ssize(done) * rows * input.width;
    matrices = matrices.subspan(done.size());
  }
}

Operand CudaOps::FusedAttention(const Batch& batch, Rows qkv, const Attention& attention,
                                const KvLayer& kv) {
  const AttentionProblem problem = {qkv, attention, kv, batch.places, Scratch(layout_.attended)};
  auto* split_results = Scratch<float>(layout_.split_results);
  auto* split_counts = Scratch<int32_t>(layout_.split_counts);
  if (batch.verify_checkpoints != nullptr) {
    VerifyAttention(launcher_, problem, batch.rows, split_results, split_counts);
  } else if (batch.decode_rows > 0) {
    DecodeAttention(launcher_, problem, batch.decode_rows, split_results, split_counts);
  }
  if (!batch.prefills.empty()) {
    // The feed-forward block's scratch buffers are adjacent and idle, so attention can use them.
    PrefillAttention(
        launcher_, problem, batch.prefills,
        {Scratch<std::byte>(layout_.gated), Scratch<std::byte>(layout_.router_logits)});
  }
  return {problem.out, attention.heads * attention.head_dim};
}

void CudaOps::Apply(const Batch& batch, const RowOp& op) { cuda::Apply(launcher_, batch, op); }

Operand CudaOps::NewOperand(int width) { return {Scratch(layout_.attended), width}; }

void CudaOps::GatedDeltaRule(const Batch& batch, const DeltaRule& rule) {
  if (batch.verify_checkpoints != nullptr) return DeltaRuleForVerifyBatch(launcher_, batch, rule);
  if (batch.decode_rows > 0) {
    Apply({.rows = batch.decode_rows, .places = batch.places}, rowwise::StepDelta{rule});
  }
  DeltaRuleForPrefills(launcher_, batch, rule, Scratch<std::byte>(layout_.delta_chunks));
}

TopKIndices CudaOps::IndexerTopK(const Batch& batch, const IndexerProblem& indexer) {
  auto* chosen = Scratch<int32_t>(layout_.chosen);
  cuda::IndexerTopK(launcher_, batch, indexer,
                    {chosen, Scratch<float>(layout_.index_scores), layout_.index_score_count,
                     reserved_limits_.indexer_keys});
  return indexer.ResultIn(chosen);
}

void CudaOps::SparseAttention(const Batch& batch, const SparseAttentionProblem& attention) {
  cuda::SparseAttention(launcher_, batch, attention, Scratch<float>(layout_.gathered));
}

Operand CudaOps::AttendPatches(const PatchHeads& heads, int first, int rows) {
  const Operand out = NewOperand(heads.count * heads.width);
  cuda::AttendPatches(launcher_, heads, first, rows, out.data);
  return out;
}

Operand CudaOps::GateUpGemm(int rows, const Normed& input, const Matrix& gate, const Matrix& up,
                            const SwiGluForm& activation) {
  const Operand out = {Scratch(layout_.gated), gate.rows};
  if (rows <= kGemvRows && GateUpGemv(launcher_, rows, input, gate, up, activation, out.data))
    return out;
  void* normed = Scratch(layout_.normed);
  Normalise(launcher_, rows, input, normed);
  LaunchGateUp(launcher_, DenseGemm(rows, normed, gate), DenseGemm(rows, normed, up), activation,
               out.data);
  return out;
}

Routing CudaOps::BeginRouting(const Normed& input, const Router& router) {
  unnormalised_ = input;
  is_grouped_ = false;
  shared_ = {};
  return {{Scratch(layout_.normed), input.rows.width}, router.logits.rows, router.rule.top_k};
}

void CudaOps::ScoreExperts(const Batch& batch, const Router& router, Rows logits) {
  if (router.rule.score != RouterScore::kSoftmax) {
    Apply(batch, rowwise::Rescore{logits, router.rule, router.selection});
  }
}

Routing CudaOps::Route(const Batch& batch, const Normed& input, const Router& router) {
  const Routing routing = BeginRouting(input, router);
  const Rows logits = {Scratch<float>(layout_.router_logits), routing.experts};
  Normed routed = input;
  if (router.norm != nullptr) routed.weights = router.norm;
  if (batch.rows > kGemvRouterRows ||
      !NormGemv(launcher_, batch.rows, routed, {&router.logits, 1}, logits, router.logit_bias)) {
    if (router.norm == nullptr) unnormalised_.reset();  // The experts take the same norm.
    Normalise(launcher_, batch.rows, routed, routing.input.data);
    if (router.serves_unlike_devices) {
      RouterGemm(launcher_, batch.rows, routing.input.data, router.logits, logits.data);
    } else {
      Gemm(batch.rows, routing.input, router.logits, {logits, false});
    }
    if (router.logit_bias != nullptr) Apply(batch, rowwise::AddBiases{logits, router.logit_bias});
  }
  ScoreExperts(batch, router, logits);
  return routing;
}

std::optional<Routing> CudaOps::RouteWithShared(const Batch& batch, const Normed& input,
                                                const Router& router, const Experts& shape,
                                                const SharedFfn& ffn) {
  const Routing routing = BeginRouting(input, router);
  const Rows logits = {Scratch<float>(layout_.router_logits), routing.experts};
  // Only the grouped GEMM needs the room of the experts' outputs.
  const SharedProducts shared = {
      ffn, {Scratch<float>(layout_.expert_outputs), SharedProducts::WidthFor(ffn)}};
  if (router.norm != nullptr || !UsesGemv(batch, routing, shape) ||
      kWordBytes * batch.rows * shared.products.width >
          layout_.router_logits - layout_.expert_outputs ||
      !RouterAndSharedGemv(launcher_, batch.rows, input, router, shape, shared, logits)) {
    return std::nullopt;
  }
  shared_ = shared;
  ScoreExperts(batch, router, logits);
  return routing;
}

bool CudaOps::UsesGemv(const Batch& batch, const Routing& routing, const Experts& experts) const {
  return batch.rows <= kGemvRows && unnormalised_ &&
         GemvFitsExperts(launcher_, routing.input.width, routing.experts_per_row, experts);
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
          .tile_rows = ChooseExpertTileRows(batch.rows * routing.experts_per_row, routing.experts)};
}

GemmProblem CudaOps::GroupedGemm(const Batch& batch, const Routing& routing, const Experts& experts,
                                 const ExpertPart& part, const Operand& input, int width) const {
  return {.input = input.data,
          .matrix = {nullptr, part.type, width, input.width},
          .slots = experts.slots,
          .slot_offset_bytes = part.offset_bytes,
          .first_expert = experts.first,
          .end_expert = experts.end,
          .bias_stride = part.bias_stride,
          .scales = part.scales,
          .groups = PairsOf(batch, routing),
          .pairs_per_input_row = input.data == routing.input.data ? routing.experts_per_row : 1,
          .out = {.biases = part.biases}};
}

Operand CudaOps::MoeGateUp(const Batch& batch, const Routing& routing, const Experts& experts) {
  const Operand out = {Scratch(layout_.gated), experts.width};
  if (unnormalised_) {
    if (UsesGemv(batch, routing, experts)) {
      MoeGateUpGemv(launcher_, batch.rows, *unnormalised_, LogitsOf(routing), experts, out.data);
      return out;
    }
    Normalise(launcher_, batch.rows, *std::exchange(unnormalised_, {}), routing.input.data);
  }
  if (!std::exchange(is_grouped_, true)) {
    GroupByExpert(launcher_, batch.places, LogitsOf(routing).logits, Scratch(layout_.choices),
                  PairsOf(batch, routing));
  }
  LaunchGateUp(launcher_,
               GroupedGemm(batch, routing, experts, experts.gate, routing.input, experts.width),
               GroupedGemm(batch, routing, experts, experts.up, routing.input, experts.width),
               experts.activation, out.data);
  return out;
}

void CudaOps::MoeDown(const Batch& batch, const Routing& routing, const Operand& input,
                      const Experts& experts, const Sum& sum) {
  if (UsesGemv(batch, routing, experts)) {
    MoeDownGemv(launcher_, batch.rows, input, LogitsOf(routing), experts,
                std::exchange(shared_, {}), sum);
    return;
  }
  GemmProblem down = GroupedGemm(batch, routing, experts, experts.down, input, sum.rows.width);
  down.out.data = Scratch(layout_.expert_outputs);
  down.out.row_stride = sum.rows.width;
  down.out.epilogue = Epilogue::kScaledQuads;
  down.out.exponents = Scratch<uint8_t>(layout_.expert_exponents);
  LaunchGemm(launcher_, down);
  SumExperts(launcher_, batch.rows, routing.experts_per_row, Scratch(layout_.choices), experts,
             down.out, sum);
}

void CudaOps::FetchExperts(std::span<const Fetch> fetches, const Experts& shape, int hidden) {
  cuda::FetchExperts(launcher_, fetches, shape, hidden);
}

void CudaOps::RequestExperts(const Batch& batch, const Normed& input, const Routing& routing,
                             const Experts& experts, const MissRequest& request) {
  cuda::RequestExperts(launcher_, batch, input, LogitsOf(routing), experts, request);
}

void CudaOps::RequestLookup(const Batch& batch, const TokenTable& tokens,
                            const LookupRequest& request) {
  cuda::RequestLookup(launcher_, batch, tokens, request);
}

void CudaOps::AddHostRows(int rows, const HostLink& link, const Sum& sum) {
  cuda::AddHostRows(launcher_, rows, link, sum);
}

void CudaOps::GatherRows(int rows, const int32_t* indices, Rows input, Rows out) {
  cuda::GatherRows(launcher_, rows, indices, input, out);
}

void CudaOps::Sample(int rows, const RowPlace* places, Rows logits, const TokenTable& tokens,
                     const Sampling* sampling, SampledToken* out) {
  cuda::Sample(launcher_, rows,
               {places, logits, tokens, sampling, out, Scratch<int32_t>(layout_.occurrences),
                Scratch(layout_.slices)});
}

void CudaOps::AppendTokens(int rows, const RowPlace* places, const SampledToken* sampled,
                           const TokenTable& tokens) {
  cuda::AppendTokens(launcher_, rows, places, sampled, tokens);
}

bool CudaOps::FuseBiases(int rows, const Normed& input, std::span<const Matrix> matrices, Rows out,
                         const float* biases) {
  return matrices.size() <= kMaxGemvMatrices && SuitsGemv(rows, matrices) &&
         NormGemv(launcher_, rows, input, matrices, out, biases);
}

bool CudaOps::FuseBiases(int rows, const Operand& input, const Matrix& matrix, const Sum& sum,
                         const float* biases) {
  return SuitsGemv(rows, {&matrix, 1}) && Gemv(launcher_, rows, input, matrix, sum, biases);
}

bool CudaOps::FuseGatedStreams(int rows, const GatedStreams& problem) {
  // The room of the normed streams, which is the same on every rank.
  const size_t room = 2 * layout_.rows * problem.streams.rows.width;
  return rows <= kFewOutputsRows &&
         cuda::FuseGatedStreams(launcher_, rows, problem,
                                {Scratch<std::byte>(layout_.attended), room});
}

bool CudaOps::FuseDeltaNet(const Batch& batch, const rowwise::PrepareDelta& prepare,
                           const rowwise::FinishHeads& finish) {
  return batch.prefills.empty() && DeltaNetStep(launcher_, batch, prepare, finish);
}

}  // namespace yoke::cuda

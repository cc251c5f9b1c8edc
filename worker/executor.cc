#include "worker/executor.h"

#include <algorithm>
#include <bit>

#include "common/architectures/shares.h"
#include "proto/plan.pb.h"
#include "proto/step.pb.h"
#include "worker/step_checker.h"

namespace yoke {
namespace {

// Decode steps are padded to one of a few sizes, each of which is captured once.
int PaddedRows(int rows, int parallel) {
  constexpr int kUnpaddedRows = 4;
  if (rows <= kUnpaddedRows) return rows;
  return std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))), parallel);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Executor>> Executor::Load(
    const RankContext& context, const ModelSpec& model, const v1::Plan& plan,
    const RankLayout& layout, const LoadProgress& progress, const RankSetting& setting) {
  Backend& backend = context.backend;
  const v1::RankPlan& rank = plan.ranks(context.rank);
  RETURN_IF_ERROR(backend.Reserve(layout.limits));
  auto pools = std::make_unique<HostPools>(backend, setting.warn);
  ASSIGN_OR_RETURN(Parking parking,
                   Parking::Map(*pools, layout.page_bytes, plan.parked_pages(),
                                rank.has_cold_node() ? rank.cold_node() : rank.numa_node()));
  ASSIGN_OR_RETURN(Sequences sequences,
                   Sequences::Allocate(backend, layout, plan.kv_pages(), std::move(parking)));
  Memory memory{.pools = std::move(pools), .sequences = std::move(sequences)};
  ASSIGN_OR_RETURN(memory.weights, backend.Allocate(layout.weights.bytes));
  ASSIGN_OR_RETURN(memory.activations, backend.Allocate(layout.activations.bytes));
  if (layout.weights.is_embedding_on_host) {
    ASSIGN_OR_RETURN(memory.host_embedding,
                     backend.AllocateHost(layout.weights.embedding.source.bytes()));
  }

  const v1::ExpertTiers& tiers = rank.tiers();
  const int64_t total_bytes = layout.weights.bytes + tiers.cache().resident_bytes() +
                              tiers.hot_bytes() + tiers.cold_bytes();
  WeightLoader loader(*model.files, backend, memory.weights.get(), total_bytes, progress);
  const Vocabulary vocabulary(model, layout.weights, loader, memory.host_embedding.get());
  ASSIGN_OR_RETURN(std::unique_ptr<Model> layers, LoadModel(model, layout.weights, loader));
  if (rank.has_tiers()) {
    const auto load = tiers.has_cache() ? LoadCachedTiers : LoadPooledTiers;
    ASSIGN_OR_RETURN(memory.tiers, load({backend, *memory.pools, loader, model, plan, rank, layout,
                                         setting.cpus, setting.popularity}));
  }
  RETURN_IF_ERROR(backend.Finish());
  loader.Finish();
  return std::unique_ptr<Executor>(
      new Executor(context, plan, layout, std::move(memory), vocabulary, std::move(layers)));
}

Executor::Executor(const RankContext& context, const v1::Plan& plan, const RankLayout& layout,
                   Memory memory, const Vocabulary& vocabulary, std::unique_ptr<Model> model)
    : context_(context),
      layout_(layout),
      parallel_(plan.parallel()),
      flow_(FlowOf(plan)),
      shared_flow_(SharedFlowOf(plan)),
      memory_(std::move(memory)),
      vocabulary_(vocabulary),
      model_(std::move(model)) {
  for (const v1::RankPlan& rank : plan.ranks())
    vocabulary_shares_.push_back(ToInterval(rank.vocabulary()));
  UseOwnMemory();
}

void Executor::UseOwnMemory() {
  residual_ = {Activation<float>(offsets_.residual), limits_.hidden};
  qkv_ = Activation<float>(offsets_.qkv);
  context_.backend.WorkIn(nullptr, limits_);
}

void Executor::BeginPass(v1::PromptPath path, int rows) {
  if (tiers() == nullptr) return;
  const LoanLayout loan = LayOutLoan(layout_, rows);
  std::byte* memory = tiers()->BeginPass(path, rows, loan.bytes);
  if (loan.bytes == 0) return;
  residual_.data = reinterpret_cast<float*>(memory + loan.residual);
  qkv_ = reinterpret_cast<float*>(memory + loan.qkv);
  context_.backend.WorkIn(memory + loan.scratch, loan.limits);
}

std::shared_future<v1::ExpertTraffic> Executor::EndPass() {
  if (tiers() == nullptr) return {};
  UseOwnMemory();
  return tiers()->EndPass();
}

absl::Status Executor::CaptureDecoding() {
  Backend& backend = context_.backend;
  places_.assign(parallel_, RowPlace());
  backend.CopyIn(places_.data(), Activation<RowPlace>(offsets_.places), parallel_ * kRowPlaceBytes);
  for (int rows = 1; rows <= parallel_; ++rows) {
    if (PaddedRows(rows, parallel_) != rows) continue;
    // Kernels load and NCCL connects on first use, which must not fall within a capture.
    const auto run = [&](void (Executor::*decode)(int, bool), bool withholds_tokens) {
      BeginPass(v1::PROMPT_PATH_CPU, rows);
      (this->*decode)(rows, withholds_tokens);
      EndPass();
    };
    if (backend.stream() != nullptr) run(&Executor::Decode, false);
    run(&Executor::ReplayDecode, false);
    if (flow_.stages > 1) run(&Executor::ReplayDecode, true);
    RETURN_IF_ERROR(backend.Finish());
    if (context_.collectives != nullptr) RETURN_IF_ERROR(context_.collectives->status());
  }
  return absl::OkStatus();
}

std::shared_future<v1::ExpertTraffic> Executor::Queue(const internal::Step& step,
                                                      Staging& staging) {
  sequences_.Update(step, staging);
  if (step.chunks().empty()) return {};
  if (OnlyDecodes(step)) {
    QueueDecoding(step, staging);
  } else {
    QueueMixed(step, staging);
  }
  return EndPass();
}

void Executor::QueueDecoding(const internal::Step& step, Staging& staging) {
  const int rows = PaddedRows(step.chunks_size(), parallel_);
  Arrange(step);
  places_.resize(rows);
  staging.Upload<RowPlace>(places_, Activation<RowPlace>(offsets_.places));
  BeginPass(v1::PROMPT_PATH_CPU, rows);
  ReplayDecode(rows, step.withholds_tokens());
}

void Executor::QueueMixed(const internal::Step& step, Staging& staging) {
  auto* output_places = Activation<RowPlace>(offsets_.output_places);
  auto* output_rows = Activation<int32_t>(offsets_.output_rows);
  const int single_rows = Arrange(step);
  staging.Upload<RowPlace>(places_, Activation<RowPlace>(offsets_.places));
  staging.Upload<RowPlace>(output_places_, output_places);
  staging.Upload<int32_t>(output_rows_, output_rows);
  const auto all_rows = static_cast<int>(places_.size());
  const v1::PromptPath path = PathOf(step, all_rows);
  BeginPass(path, all_rows);
  Forward(path == v1::PROMPT_PATH_SHARED && shared_flow_ ? *shared_flow_ : flow_, all_rows,
          single_rows, runs_);

  const auto outputs = static_cast<int>(output_rows_.size());
  const Rows picked{Activation<float>(offsets_.picked), limits_.hidden};
  for (int first = 0; first < outputs; first += limits_.sampled_rows) {
    const int rows = std::min(limits_.sampled_rows, outputs - first);
    SampledToken* out = Activation<SampledToken>(offsets_.sampled) + first;
    if (vocabulary_.has_head()) {
      context_.backend.PickRows(rows, output_rows + first, residual_, picked);
    }
    Emit(rows, picked, output_places + first, out);
    if (!step.withholds_tokens()) AppendTokens(rows, output_places + first, out);
  }
}

int Executor::Arrange(const internal::Step& step) {
  int single_rows = 0;
  int rows = 0;
  for (const internal::Chunk& chunk : step.chunks()) {
    single_rows += chunk.rows() == 1 ? 1 : 0;
    rows += chunk.rows();
  }
  places_.resize(rows);
  runs_.clear();
  output_places_.clear();
  output_rows_.clear();

  int next_single_row = 0;
  int next_run_row = single_rows;
  for (const internal::Chunk& chunk : step.chunks()) {
    int& row = chunk.rows() == 1 ? next_single_row : next_run_row;
    if (chunk.rows() > 1) runs_.push_back({row, chunk.rows(), {chunk.slot(), chunk.position()}});
    for (int i = 0; i < chunk.rows(); ++i, ++row) {
      places_[row] = {chunk.slot(), chunk.position() + i};
      if (i < chunk.rows() - chunk.outputs()) continue;
      output_places_.push_back(places_[row]);
      output_rows_.push_back(row);
    }
  }
  return single_rows;
}

void Executor::ReplayDecode(int rows, bool withholds_tokens) {
  context_.backend.Replay(withholds_tokens ? -rows : rows,
                          [this, rows, withholds_tokens] { Decode(rows, withholds_tokens); });
}

void Executor::Decode(int rows, bool withholds_tokens) {
  const auto* places = Activation<RowPlace>(offsets_.places);
  auto* out = Activation<SampledToken>(offsets_.sampled);
  Forward(flow_, rows, rows, {});
  Emit(rows, residual_, places, out);
  if (!withholds_tokens) AppendTokens(rows, places, out);
}

void Executor::Forward(const Flow& flow, int rows, int single_rows, std::span<const Run> runs) {
  Relay relay(context_, flow, rows, residual_);
  const Pass pass{.backend = context_.backend,
                  .relay = relay,
                  .batch = {rows, single_rows, Activation<RowPlace>(offsets_.places), runs},
                  .tokens = sequences_.tokens(),
                  .kv = sequences_.kv(),
                  .residual = residual_,
                  .qkv = qkv_,
                  .tiers = tiers()};
  vocabulary_.Embed(pass);
  model_->Run(pass);
}

void Executor::Emit(int rows, Rows hidden, const RowPlace* places, SampledToken* out) {
  const auto& [backend, collectives, rank] = context_;
  const Rows logits{Activation<float>(offsets_.logits), limits_.vocabulary};
  if (vocabulary_.has_head()) vocabulary_.Project(backend, rows, hidden, logits);
  if (flow_.head_holders.size() > 1) {
    collectives->GatherColumns(flow_.sampler(), rows, logits, vocabulary_shares_);
  }
  if (samples())
    backend.Sample(rows, places, logits, sequences_.tokens(), sequences_.sampling(), out);
}

void Executor::AppendTokens(int rows, const RowPlace* places, SampledToken* sampled) {
  const auto& [backend, collectives, rank] = context_;
  if (flow_.tokens.involves(rank)) {
    collectives->Run(flow_.tokens, sampled, rows * kSampledTokenBytes);
  }
  if (samples() || vocabulary_.has_embedding()) {
    backend.AppendTokens(rows, places, sampled, sequences_.tokens());
  }
}

}  // namespace yoke

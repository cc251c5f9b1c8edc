#include "worker/executor.h"

#include <algorithm>
#include <bit>

#include "common/architectures/shares.h"
#include "proto/plan.pb.h"
#include "proto/step.pb.h"

namespace yoke {
namespace {

// Decode steps are padded to one of a few sizes, each of which is captured once.
int PaddedRows(int rows, int parallel) {
  constexpr int kUnpaddedRows = 4;
  if (rows <= kUnpaddedRows) return rows;
  return std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))), parallel);
}

bool IsDecoding(const internal::Chunk& chunk) { return chunk.rows() == 1 && chunk.outputs() == 1; }

}  // namespace

absl::StatusOr<std::unique_ptr<Executor>> Executor::Load(const RankContext& context,
                                                         const ModelSpec& model,
                                                         const v1::Plan& plan,
                                                         const RankLayout& layout,
                                                         const LoadProgress& progress) {
  Backend& backend = context.backend;
  RETURN_IF_ERROR(backend.Reserve(layout.limits));
  ASSIGN_OR_RETURN(Buffer weights, backend.Allocate(layout.weights.bytes));
  ASSIGN_OR_RETURN(Buffer activations, backend.Allocate(layout.activations.bytes));
  ASSIGN_OR_RETURN(Sequences sequences,
                   Sequences::Allocate(backend, layout, plan.kv_pages(), plan.parked_pages()));

  WeightLoader loader(*model.files, backend, weights.get(), layout.weights.bytes, progress);
  const Vocabulary vocabulary(model, layout.weights, loader);
  ASSIGN_OR_RETURN(std::unique_ptr<Model> layers, LoadModel(model, layout.weights, loader));
  RETURN_IF_ERROR(backend.Finish());
  loader.Finish();
  return std::unique_ptr<Executor>(new Executor(
      context, plan, layout, {std::move(weights), std::move(activations), std::move(sequences)},
      vocabulary, std::move(layers)));
}

Executor::Executor(const RankContext& context, const v1::Plan& plan, const RankLayout& layout,
                   Memory memory, const Vocabulary& vocabulary, std::unique_ptr<Model> model)
    : context_(context),
      limits_(layout.limits),
      offsets_(layout.activations),
      parallel_(plan.parallel()),
      flow_(FlowOf(plan)),
      weights_(std::move(memory.weights)),
      activations_(std::move(memory.activations)),
      sequences_(std::move(memory.sequences)),
      vocabulary_(vocabulary),
      model_(std::move(model)) {
  for (const v1::RankPlan& rank : plan.ranks())
    vocabulary_shares_.push_back(ToInterval(rank.vocabulary()));
}

absl::Status Executor::CaptureDecoding() {
  Backend& backend = context_.backend;
  places_.assign(parallel_, RowPlace());
  backend.CopyIn(places_.data(), Activation<RowPlace>(offsets_.places), parallel_ * kRowPlaceBytes);
  for (int rows = 1; rows <= parallel_; ++rows) {
    if (PaddedRows(rows, parallel_) != rows) continue;
    // Kernels load and NCCL connects on first use, which must not fall within a capture.
    if (backend.stream() != nullptr) Decode(rows, false);
    ReplayDecode(rows, false);
    if (flow_.stages > 1) ReplayDecode(rows, true);
    RETURN_IF_ERROR(backend.Finish());
    if (context_.collectives != nullptr) RETURN_IF_ERROR(context_.collectives->status());
  }
  return absl::OkStatus();
}

void Executor::Queue(const internal::Step& step, Staging& staging) {
  sequences_.Update(step, staging);
  if (step.chunks().empty()) return;
  if (std::all_of(step.chunks().begin(), step.chunks().end(), IsDecoding)) {
    QueueDecoding(step, staging);
  } else {
    QueueMixed(step, staging);
  }
}

void Executor::QueueDecoding(const internal::Step& step, Staging& staging) {
  const int rows = PaddedRows(step.chunks_size(), parallel_);
  Arrange(step);
  places_.resize(rows);
  staging.Upload<RowPlace>(places_, Activation<RowPlace>(offsets_.places));
  ReplayDecode(rows, step.withholds_tokens());
}

void Executor::QueueMixed(const internal::Step& step, Staging& staging) {
  auto* output_places = Activation<RowPlace>(offsets_.output_places);
  auto* output_rows = Activation<int32_t>(offsets_.output_rows);
  const int single_rows = Arrange(step);
  staging.Upload<RowPlace>(places_, Activation<RowPlace>(offsets_.places));
  staging.Upload<RowPlace>(output_places_, output_places);
  staging.Upload<int32_t>(output_rows_, output_rows);
  Forward(static_cast<int>(places_.size()), single_rows, runs_);

  const auto outputs = static_cast<int>(output_rows_.size());
  const Rows picked{Activation<float>(offsets_.picked), limits_.hidden};
  for (int first = 0; first < outputs; first += limits_.sampled_rows) {
    const int rows = std::min(limits_.sampled_rows, outputs - first);
    SampledToken* out = Activation<SampledToken>(offsets_.sampled) + first;
    if (vocabulary_.has_head()) {
      context_.backend.PickRows(rows, output_rows + first, residual(), picked);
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
  Forward(rows, rows, {});
  Emit(rows, residual(), places, out);
  if (!withholds_tokens) AppendTokens(rows, places, out);
}

void Executor::Forward(int rows, int single_rows, std::span<const Run> runs) {
  Relay relay(context_, flow_, rows, residual());
  const Pass pass{.backend = context_.backend,
                  .relay = relay,
                  .batch = {rows, single_rows, Activation<RowPlace>(offsets_.places), runs},
                  .tokens = sequences_.tokens(),
                  .kv = sequences_.kv(),
                  .residual = residual(),
                  .qkv = Activation<float>(offsets_.qkv)};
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

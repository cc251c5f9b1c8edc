#include "worker/executor.h"

#include <algorithm>
#include <bit>

#include "proto/plan.pb.h"
#include "proto/step.pb.h"
#include "worker/graph_keys.h"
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

Executor::Executor(std::unique_ptr<LoadedRank> rank, const v1::Plan& plan)
    : rank_(std::move(rank)),
      parallel_(plan.parallel()),
      step_rows_(plan.step_rows()),
      flow_(FlowOf(plan)),
      model_(*rank_, flow_),
      sampler_(*rank_, model_),
      drafter_(*rank_, model_) {}

absl::Status Executor::CaptureDecoding() {
  const auto& [backend, collectives, rank] = rank_->context;
  const int verify_rows = std::min(step_rows_, kMaxVerifyRows);
  const std::vector<RowPlace> padding(std::max(parallel_, verify_rows));
  backend.CopyIn(padding.data(), rank_->places(), std::ssize(padding) * kRowPlaceBytes);
  model_.CaptureOverlapped();
  drafter_.Capture(std::min(verify_rows, kMaxStepCheckpoints));
  for (int rows = 1; rows <= parallel_; ++rows) {
    if (PaddedRows(rows, parallel_) != rows) continue;
    const auto run = [&](void (Executor::*decode)(int, bool), bool withholds_tokens) {
      model_.BeginPass(v1::PROMPT_PATH_CPU, rows);
      (this->*decode)(rows, withholds_tokens);
      model_.EndPass();
    };
    // Kernels load and NCCL connects on first use, which must not fall within a capture.
    if (backend.stream() != nullptr) run(&Executor::Decode, false);
    run(&Executor::LaunchDecode, false);
    if (flow_.stages > 1) run(&Executor::LaunchDecode, true);
    RETURN_IF_ERROR(backend.Finish());
    if (collectives != nullptr) RETURN_IF_ERROR(collectives->status());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_future<v1::ExpertTraffic>> Executor::Queue(const internal::Step& step,
                                                                      Staging& staging) {
  rank_->sequences.Update(step, staging);
  for (const internal::Admission& admission : step.admissions()) drafter_.Admit(admission.slot());
  if (step.has_draft()) drafter_.Draft(step.draft(), staging);
  if (step.chunks().empty()) return std::shared_future<v1::ExpertTraffic>();
  step_.Arrange(step);
  ASSIGN_OR_RETURN(const std::span<const float> looked_up, model_.LookUp(step_.places));
  const bool only_decodes = OnlyDecodes(step);
  if (only_decodes) step_.places.resize(PaddedRows(step_.decode_rows, parallel_));
  const auto rows = static_cast<int>(step_.places.size());
  staging.Upload<RowPlace>(step_.places, rank_->places());
  const Batch batch = model_.BeginPass(PathOf(step, rows), step_, staging);
  staging.Upload(looked_up, model_.activations().looked_up.data);
  if (only_decodes) {
    LaunchDecode(rows, step.withholds_tokens());
  } else {
    model_.Forward(batch, step_.images);
    sampler_.SampleOutputs(step_, step.withholds_tokens(), staging);
    drafter_.Follow({rows, step_.decode_rows, rank_->places(), step_.prefills, step_.checkpoints});
  }
  return model_.EndPass();
}

void Executor::LaunchDecode(int rows, bool withholds_tokens) {
  rank_->context.backend.LaunchGraph(
      DecodeKey(rows, withholds_tokens),
      [this, rows, withholds_tokens] { Decode(rows, withholds_tokens); });
}

void Executor::Decode(int rows, bool withholds_tokens) {
  const Batch batch = {rows, rows, rank_->places()};
  model_.Forward(batch);
  sampler_.SampleAll(rows, withholds_tokens);
  drafter_.Follow(batch);
}

}  // namespace yoke

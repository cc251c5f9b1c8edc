#include "worker/executor.h"

#include <algorithm>
#include <array>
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
      most_verify_graph_rows_(plan.speculate() == "off" || plan.exact()
                                  ? 0
                                  : std::min(rank_->layout.limits.rows, kMaxVerifyRows)),
      flow_(FlowOf(plan)),
      model_(*rank_, flow_),
      sampler_(*rank_, model_),
      drafter_(*rank_, model_) {}

absl::Status Executor::status() const {
  if (rank_->ngrams != nullptr) RETURN_IF_ERROR(rank_->ngrams->status());
  return offload() != nullptr ? offload()->status() : absl::OkStatus();
}

void Executor::Abort() const {
  if (rank_->ngrams != nullptr) rank_->ngrams->Close();
  if (offload() != nullptr) offload()->Abort();
}

// Runs `work` as a pass of so many padding rows.
absl::Status Executor::Capture(int rows, const std::function<void()>& work) {
  const auto& [backend, collectives, rank] = rank_->context;
  const std::vector<RowPlace> padding(rows);
  model_.BeginPass(v1::PROMPT_PATH_CPU, padding, rows);
  work();
  model_.EndPass();
  RETURN_IF_ERROR(backend.Finish());
  return collectives != nullptr ? collectives->status() : absl::OkStatus();
}

absl::Status Executor::CaptureDecoding() {
  Backend& backend = rank_->context.backend;
  const int speculative_rows = std::min(step_rows_, kMaxVerifyStepRows);
  const std::vector<RowPlace> padding(std::max(parallel_, speculative_rows));
  backend.CopyIn(padding.data(), rank_->places(), std::ssize(padding) * kRowPlaceBytes);
  const std::vector<int32_t> no_checkpoints(kMaxVerifyRows, -1);
  backend.CopyIn(no_checkpoints.data(),
                 rank_->Activation<int32_t>(&ActivationsLayout::verify_checkpoints),
                 kWordBytes * kMaxVerifyRows);
  // Kernels load and NCCL connects on first use, which must not fall within a capture.
  const bool warms_up = backend.stream() != nullptr;
  for (int rows = 2; rows <= most_verify_graph_rows_; ++rows) {
    if (!IsVerifyGraph(rows)) continue;
    if (warms_up) RETURN_IF_ERROR(Capture(rows, [&] { Verify(rows); }));
    RETURN_IF_ERROR(Capture(rows, [&] { LaunchVerify(rows); }));
  }
  drafter_.Capture(std::min(parallel_, kMaxDraftSequences), speculative_rows);
  for (int rows = 1; rows <= parallel_; ++rows) {
    if (PaddedRows(rows, parallel_) != rows) continue;
    if (warms_up) RETURN_IF_ERROR(Capture(rows, [&] { Decode(rows, false); }));
    RETURN_IF_ERROR(Capture(rows, [&] { LaunchDecode(rows, false); }));
    if (flow_.stages > 1) RETURN_IF_ERROR(Capture(rows, [&] { LaunchDecode(rows, true); }));
  }
  has_captured_ = true;
  return absl::OkStatus();
}

absl::StatusOr<std::shared_future<v1::ExpertTraffic>> Executor::Queue(const internal::Step& step,
                                                                      Staging& staging) {
  rank_->sequences.Update(step, staging);
  for (const internal::Admission& admission : step.admissions()) drafter_.Admit(admission.slot());
  if (step.has_draft()) drafter_.Draft(step.draft(), staging);
  if (step.chunks().empty()) return std::shared_future<v1::ExpertTraffic>();
  step_.Arrange(step);
  const bool only_decodes = OnlyDecodes(step);
  if (only_decodes) step_.places.resize(PaddedRows(step_.decode_rows, parallel_));
  const auto rows = static_cast<int>(step_.places.size());
  staging.Upload<RowPlace>(step_.places, rank_->places());
  const v1::PromptPath path = PathOf(step, rows);
  model_.BeginPass(path, step_.places, only_decodes ? rows : step_.decode_rows);
  if (only_decodes) {
    LaunchDecode(rows, step.withholds_tokens());
    return model_.EndPass();
  }
  const Batch batch = {rows, step_.decode_rows, rank_->places(), step_.prefills, step_.checkpoints};
  if (has_captured_ && IsVerifyGraph(rows) && step.chunks_size() == 1 && step_.images.empty() &&
      path == v1::PROMPT_PATH_CPU) {
    UploadCheckpoints(staging);
    LaunchVerify(rows);
  } else {
    model_.Forward(batch, step_.images);
  }
  sampler_.SampleOutputs(step_, step.withholds_tokens(), staging);
  drafter_.Follow(batch);
  return model_.EndPass();
}

void Executor::UseIdleTime(const internal::Step& step) {
  int rows = 0;
  for (const internal::Chunk& chunk : step.chunks()) rows += chunk.rows() - 1;
  rank_->sequences.PrepareSwap(rows);
}

bool Executor::IsVerifyGraph(int rows) const {
  return rows > 1 && rows <= most_verify_graph_rows_ &&
         std::has_single_bit(static_cast<unsigned>(rows));
}

void Executor::UploadCheckpoints(Staging& staging) const {
  std::array<int32_t, kMaxVerifyRows> slots;
  slots.fill(-1);
  for (const StateCheckpoint& checkpoint : step_.checkpoints)
    slots[checkpoint.row] = checkpoint.slot;
  staging.Upload<int32_t>(slots,
                          rank_->Activation<int32_t>(&ActivationsLayout::verify_checkpoints));
}

void Executor::LaunchVerify(int rows) {
  rank_->context.backend.LaunchGraph(VerifyKey(rows), [this, rows] { Verify(rows); });
}

void Executor::Verify(int rows) {
  model_.Forward(
      {.rows = rows,
       .places = rank_->places(),
       .verify_checkpoints = rank_->Activation<int32_t>(&ActivationsLayout::verify_checkpoints)});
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

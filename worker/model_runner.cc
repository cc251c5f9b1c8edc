#include "worker/model_runner.h"

#include <algorithm>
#include <array>

#include "worker/exchange_overlap.h"

namespace yoke {

ModelRunner::ModelRunner(LoadedRank& rank, const Flow& flow)
    : rank_(rank), flow_(flow), overlap_(DualBatchOverlap::For(flow, rank.context.rank)) {
  activations_.output = {rank.Activation<float>(&ActivationsLayout::logits),
                         layout_.limits.vocabulary};
  UseOwnMemory();
}

void ModelRunner::UseMemory(std::byte* memory, const PassLayout& layout) {
  const auto rows = [&](int64_t offset, int width) {
    return Rows{reinterpret_cast<float*>(memory + offset), width};
  };
  activations_.residual = rows(layout.residual, layout_.widths.residual);
  activations_.working = rows(layout.working, layout_.widths.working);
  activations_.carried = rows(layout.carried, layout_.widths.carried);
  activations_.looked_up = rows(layout.looked_up, layout_.widths.looked_up);
}

void ModelRunner::UseOwnMemory() {
  UseMemory(rank_.activations.get(), layout_.activations.pass);
  scratch_ = nullptr;
  backend_.UseScratch(nullptr, layout_.limits);
}

bool ModelRunner::CanOverlap(int rows) const {
  return overlap_ && has_captured_ && rows <= 2 * layout_.limits.micro_batch_rows &&
         std::ranges::count(DualBatchOverlap::kRows, rows) != 0;
}

Batch ModelRunner::OverlappedBatch(int rows) const {
  return {.rows = rows,
          .places = rank_.places(),
          .verify_checkpoints = rank_.Activation<int32_t>(&ActivationsLayout::verify_checkpoints)};
}

void ModelRunner::CaptureOverlapped() {
  has_captured_ = true;
  const std::vector<int32_t> no_checkpoints(kMaxVerifyRows, -1);
  for (const int rows : DualBatchOverlap::kRows) {
    if (!overlap_ || !CanOverlap(rows)) continue;
    backend_.CopyIn(no_checkpoints.data(),
                    rank_.Activation<int32_t>(&ActivationsLayout::verify_checkpoints),
                    rows * int64_t{sizeof(int32_t)});
    overlap_->Prepare(layout_.forward, Bind(OverlappedBatch(rows)));
  }
}

// A prompt's rows are read while the step before it runs, but a sampled token's must wait for it.
absl::StatusOr<std::span<const float>> ModelRunner::LookUp(std::span<const RowPlace> places) {
  if (rank_.ngrams == nullptr) return std::span<const float>();
  row_tokens_.resize(places.size());
  for (size_t row = places.size(); row-- > 0;) {
    // Waiting for the stream would spin on a core that the CPU's experts need.
    if (!rank_.sequences.KnowsToken(places[row]) && last_traffic_.valid()) last_traffic_.wait();
    row_tokens_[row] = rank_.sequences.TokensUpTo(places[row]);
  }
  return rank_.ngrams->LookUp(row_tokens_);
}

void ModelRunner::BeginPass(v1::PromptPath path, int rows) {
  if (path == v1::PROMPT_PATH_SHARED && layout_.shared_forward) program_ = &*layout_.shared_forward;
  if (rank_.offload == nullptr) return;
  const LoanLayout loan = LayOutLoan(layout_, rows);
  std::byte* memory = rank_.offload->BeginPass(path, rows, loan.bytes);
  if (loan.bytes == 0) return;
  UseMemory(memory, loan.pass);
  scratch_ = memory + loan.scratch;
  scratch_limits_ = loan.limits;
  backend_.UseScratch(scratch_, scratch_limits_);
}

Batch ModelRunner::BeginPass(v1::PromptPath path, const StepBatch& step, Staging& staging) {
  const auto rows = static_cast<int>(step.places.size());
  const Batch whole = {rows, step.decode_rows, rank_.places(), step.prefills, step.checkpoints};
  if (step.prefills.size() != 1 || step.decode_rows > 0 || path != v1::PROMPT_PATH_CPU ||
      !CanOverlap(rows)) {
    BeginPass(path, rows);
    return whole;
  }
  if (!rank_.offload->BeginVerifyBatch(rows)) return whole;
  std::array<int32_t, kMaxVerifyRows> slots;
  slots.fill(-1);
  for (const StateCheckpoint& checkpoint : step.checkpoints)
    slots[checkpoint.row] = checkpoint.slot;
  staging.Upload<int32_t>(slots, rank_.Activation<int32_t>(&ActivationsLayout::verify_checkpoints));
  return OverlappedBatch(rows);
}

std::shared_future<v1::ExpertTraffic> ModelRunner::EndPass() {
  program_ = &layout_.forward;
  if (rank_.offload == nullptr) return {};
  UseOwnMemory();
  return last_traffic_ = rank_.offload->EndPass();
}

Pass ModelRunner::Bind(const Batch& batch) const {
  const Sequences& sequences = rank_.sequences;
  return {.context = rank_.context,
          .weights = {rank_.weights.get(), rank_.host_weights.get()},
          .batch = batch,
          .activations = activations_,
          .tokens = sequences.tokens(),
          .kv = sequences.kv(),
          .state = sequences.state(),
          .images = sequences.images(),
          .sampling = sequences.sampling(),
          .offload = rank_.offload.get()};
}

void ModelRunner::Forward(const Batch& batch, std::span<const StepBatch::ImageChunk> images) {
  rank_.sequences.Halt(batch.decode_rows, rank_.places());
  Pass pass = Bind(batch);
  pass.insert_images = [this, &images](Rows embeddings) {
    for (const auto& [chunk, row] : images) {
      rank_.images->Insert(*chunk, {RowOf(embeddings, row), embeddings.width});
      backend_.UseScratch(scratch_, scratch_limits_);
    }
  };
  if (overlap_ && batch.verify_checkpoints != nullptr) return overlap_->Run(*program_, pass);
  if (flow_.OverlapsExchanges(batch.rows)) return RunWithOverlappedExchanges(*program_, pass);
  RunOps(program_->ops, pass);
}

}  // namespace yoke

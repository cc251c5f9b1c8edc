#include "worker/model_runner.h"

#include <utility>

#include "worker/exchange_overlap.h"

namespace yoke {

ModelRunner::ModelRunner(LoadedRank& rank, const Flow& flow) : rank_(rank), flow_(flow) {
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

// The device requests the n-gram rows of a decode or verify batch, whose tokens may yet be drawn.
int ModelRunner::RequestedRows(int rows, int decode_rows) const {
  if (rank_.ngrams == nullptr) return 0;
  return rows <= rank_.ngrams->most_rows() ? rows : decode_rows;
}

// A prompt's rows are read here, while the device runs what is queued already.
void ModelRunner::AwaitNgrams(const Batch& batch) {
  const int requested = RequestedRows(batch.rows, batch.decode_rows);
  const Rows out = activations_.looked_up;
  if (requested > 0) backend_.AddHostRows(requested, rank_.ngrams->request().link, {out, false});
  if (requested == batch.rows) return;
  row_tokens_.resize(batch.rows - requested);
  for (size_t i = row_tokens_.size(); i-- > 0;) {
    row_tokens_[i] = rank_.sequences.TokensUpTo(places_[requested + i]);
  }
  rank_.ngrams->Upload(row_tokens_, RowOf(out, requested));
}

void ModelRunner::BeginPass(v1::PromptPath path, std::span<const RowPlace> places,
                            int decode_rows) {
  const auto rows = static_cast<int>(places.size());
  places_ = places;
  if (const int requested = RequestedRows(rows, decode_rows); requested > 0) {
    rank_.ngrams->Expect(requested, last_traffic_);
  }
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
  bool has_ngrams = false;  // Several layers and micro-batches may ask.
  pass.await_ngrams = [&] {
    if (!std::exchange(has_ngrams, true)) AwaitNgrams(batch);
  };
  if (const int requested = RequestedRows(batch.rows, batch.decode_rows); requested > 0) {
    backend_.RequestLookup({.rows = requested, .places = batch.places}, pass.tokens,
                           rank_.ngrams->request());
  }
  if (flow_.OverlapsExchanges(batch.rows)) return RunWithOverlappedExchanges(*program_, pass);
  RunOps(program_->ops, pass);
}

}  // namespace yoke

#include "worker/executor.h"

#include <algorithm>
#include <array>
#include <bit>

#include "common/architectures/shares.h"
#include "proto/plan.pb.h"
#include "proto/step.pb.h"
#include "worker/replay_keys.h"
#include "worker/step_checker.h"

namespace yoke {
namespace {

// Decode steps are padded to one of a few sizes, each of which is captured once.
int PaddedRows(int rows, int parallel) {
  constexpr int kUnpaddedRows = 4;
  if (rows <= kUnpaddedRows) return rows;
  return std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))), parallel);
}

absl::StatusOr<Buffer> RoomForEmbedding(Backend& backend, const WeightsLayout& weights) {
  if (!weights.is_embedding_on_host) return Buffer();
  return backend.AllocateHost(weights.embedding.source.bytes());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Executor>> Executor::Load(
    const RankContext& context, const ModelSpec& model, const v1::Plan& plan,
    const RankLayout& layout, const LoadProgress& progress, const RankSetting& setting) {
  Backend& backend = context.backend;
  const v1::RankPlan& rank = plan.ranks(context.rank);
  RETURN_IF_ERROR(backend.Reserve(layout.limits));
  auto pools = std::make_unique<HostPools>(backend, context.rank, setting.warn);
  ASSIGN_OR_RETURN(Sequences sequences,
                   Sequences::Allocate(backend, *pools, layout, plan,
                                       rank.has_cold_node() ? rank.cold_node() : rank.numa_node()));
  Memory memory{.pools = std::move(pools), .sequences = std::move(sequences)};
  ASSIGN_OR_RETURN(memory.weights, backend.Allocate(layout.weights.bytes));
  ASSIGN_OR_RETURN(memory.activations, backend.Allocate(layout.activations.bytes));
  ASSIGN_OR_RETURN(memory.host_embedding, RoomForEmbedding(backend, layout.weights));

  const v1::ExpertTiers& tiers = rank.tiers();
  const int64_t total_bytes = layout.weights.bytes + tiers.cache().resident_bytes() +
                              tiers.hot_bytes() + tiers.cold_bytes();
  WeightLoader loader(*model.files, backend, memory.weights.get(), total_bytes, progress);
  const ModelSource source = MakeSource(model, layout.weights, loader, setting.cpus);
  const Vocabulary vocabulary(source, memory.host_embedding.get());
  ASSIGN_OR_RETURN(std::unique_ptr<Model> layers, LoadModel(source));
  std::unique_ptr<DraftHead> draft_head;
  if (const std::optional<DraftHeadLayout>& share = layout.draft_head) {
    ASSIGN_OR_RETURN(memory.draft_embedding, RoomForEmbedding(backend, share->weights));
    ASSIGN_OR_RETURN(draft_head,
                     DraftHead::Load(source, *share, vocabulary, memory.draft_embedding.get()));
  }
  if (model.vision && layout.vision) {
    ASSIGN_OR_RETURN(memory.images,
                     ImageRows::Load(backend, *model.vision, *layout.vision, loader));
    backend.WorkIn(nullptr, layout.limits);
  }
  if (rank.has_tiers()) {
    const auto load = tiers.has_cache() ? LoadCachedTiers : LoadPooledTiers;
    ASSIGN_OR_RETURN(memory.tiers,
                     load({backend, *memory.pools, loader, model, plan, rank, layout, setting.cpus,
                           setting.popularity, memory.sequences.shareable()}));
    if (tiers.has_cache()) memory.sequences.ShareWith(memory.tiers.get());
  }
  RETURN_IF_ERROR(backend.Finish());
  loader.Finish();
  return std::unique_ptr<Executor>(new Executor(context, model, plan, layout, std::move(memory),
                                                vocabulary, std::move(layers),
                                                std::move(draft_head)));
}

Executor::Executor(const RankContext& context, const ModelSpec& spec, const v1::Plan& plan,
                   const RankLayout& layout, Memory memory, const Vocabulary& vocabulary,
                   std::unique_ptr<Model> model, std::unique_ptr<DraftHead> draft_head)
    : context_(context),
      layout_(layout),
      parallel_(plan.parallel()),
      step_rows_(plan.step_rows()),
      flow_(FlowOf(plan)),
      shared_flow_(SharedFlowOf(plan)),
      memory_(std::move(memory)),
      vocabulary_(vocabulary),
      model_(std::move(model)),
      draft_head_(std::move(draft_head)) {
  for (const v1::RankPlan& rank : plan.ranks())
    vocabulary_shares_.push_back(ToInterval(rank.vocabulary()));
  // Such models read tokens in their layers, and halt at them.
  if (spec.HasState() && plan.ranks_size() > 1) {
    flow_.tokens = {.kind = Exchange::Kind::kBroadcast, .from = flow_.sampler()};
  }
  UseOwnMemory();
}

void Executor::UseMemory(std::byte* memory, const PassLayout& layout) {
  const auto rows = [&](int64_t offset, int width) {
    return Rows{reinterpret_cast<float*>(memory + offset), width};
  };
  residual_ = rows(layout.residual, layout_.widths.residual);
  working_ = rows(layout.working, layout_.widths.working);
  looked_up_ = rows(layout.looked_up, layout_.widths.looked_up);
}

void Executor::UseOwnMemory() {
  UseMemory(memory_.activations.get(), offsets_.pass);
  scratch_ = nullptr;
  context_.backend.WorkIn(nullptr, limits_);
}

void Executor::BeginPass(v1::PromptPath path, int rows) {
  if (tiers() == nullptr) return;
  const LoanLayout loan = LayOutLoan(layout_, rows);
  std::byte* memory = tiers()->BeginPass(path, rows, loan.bytes);
  if (loan.bytes == 0) return;
  UseMemory(memory, loan.pass);
  scratch_ = memory + loan.scratch;
  scratch_limits_ = loan.limits;
  context_.backend.WorkIn(scratch_, scratch_limits_);
}

std::shared_future<v1::ExpertTraffic> Executor::EndPass() {
  if (tiers() == nullptr) return {};
  UseOwnMemory();
  return last_traffic_ = tiers()->EndPass();
}

bool Executor::CanStagger(int rows) const {
  return staggering_ && rows <= 2 * limits_.side_rows &&
         std::ranges::count(Staggering::kRows, rows) != 0;
}

Batch Executor::WindowOf(int rows) const {
  return {.rows = rows, .places = places(), .window_marks = window_marks()};
}

void Executor::CaptureWindows() {
  staggering_ = Staggering::For(flow_, context_.rank);
  const std::vector<int32_t> no_marks(kMostWindowRows, -1);
  for (const int rows : Staggering::kRows) {
    if (!CanStagger(rows)) continue;
    context_.backend.CopyIn(no_marks.data(), window_marks(), rows * int64_t{sizeof(int32_t)});
    Relay relay(context_, flow_, rows, residual_);
    Pass pass = PassOf(relay, WindowOf(rows));
    pass.tiers = tiers();
    staggering_->Prepare(*model_, pass);
  }
}

void Executor::CaptureGuesses(int most) {
  if (draft_head_ == nullptr || context_.backend.stream() == nullptr) return;
  Guess(0);
  for (int depth = 0; depth < most; ++depth) ReplayGuess(depth);
}

bool Executor::BeginWindow(int rows, Staging& staging) {
  if (!tiers()->BeginWindow(rows)) return false;
  std::array<int32_t, kMostWindowRows> slots;
  slots.fill(-1);
  for (const Mark& mark : marks_) slots[mark.row] = mark.slot;
  staging.Upload<int32_t>(slots, window_marks());
  return true;
}

absl::Status Executor::CaptureDecoding() {
  Backend& backend = context_.backend;
  const int window_rows = std::min(step_rows_, kMostWindowRows);
  places_.assign(std::max(parallel_, window_rows), RowPlace());
  backend.CopyIn(places_.data(), places(), std::ssize(places_) * kRowPlaceBytes);
  CaptureWindows();
  CaptureGuesses(std::min(window_rows, kMaxMarks));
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

absl::StatusOr<std::shared_future<v1::ExpertTraffic>> Executor::Queue(const internal::Step& step,
                                                                      Staging& staging) {
  sequences_.Update(step, staging);
  if (step.has_drafting() && draft_head_ != nullptr) Draft(step.drafting(), staging);
  if (step.chunks().empty()) return std::shared_future<v1::ExpertTraffic>();
  const int single_rows = Arrange(step);
  ASSIGN_OR_RETURN(const std::span<const float> looked_up, LookUp());
  const bool only_decodes = OnlyDecodes(step);
  if (only_decodes) places_.resize(PaddedRows(single_rows, parallel_));
  const auto rows = static_cast<int>(places_.size());
  const v1::PromptPath path = PathOf(step, rows);
  staging.Upload<RowPlace>(places_, places());
  const bool is_window =
      runs_.size() == 1 && single_rows == 0 && path == v1::PROMPT_PATH_CPU && CanStagger(rows);
  if (!is_window) BeginPass(path, rows);
  const bool is_staggered = is_window && BeginWindow(rows, staging);
  staging.Upload(looked_up, looked_up_.data);
  if (only_decodes) {
    ReplayDecode(rows, step.withholds_tokens());
  } else {
    const Batch batch = {rows, single_rows, places(), runs_, marks_};
    Forward(path == v1::PROMPT_PATH_SHARED && shared_flow_ ? *shared_flow_ : flow_,
            is_staggered ? WindowOf(rows) : batch);
    EmitOutputs(step.withholds_tokens(), staging);
    Follow(batch);
  }
  return EndPass();
}

// A prompt's rows are read while the step before it runs, but a drawn token's must wait for it.
absl::StatusOr<std::span<const float>> Executor::LookUp() {
  if (looked_up_.width == 0) return std::span<const float>();
  row_tokens_.resize(places_.size());
  for (size_t row = places_.size(); row-- > 0;) {
    // Waiting for the queue spins, on a core that computing the misses has a better use for.
    if (!sequences_.KnowsToken(places_[row]) && last_traffic_.valid()) last_traffic_.wait();
    row_tokens_[row] = sequences_.TokensUpTo(places_[row]);
  }
  return model_->LookUp(row_tokens_);
}

void Executor::EmitOutputs(bool withholds_tokens, Staging& staging) {
  auto* output_places = Activation<RowPlace>(offsets_.output_places);
  auto* output_rows = Activation<int32_t>(offsets_.output_rows);
  staging.Upload<RowPlace>(output_places_, output_places);
  staging.Upload<int32_t>(output_rows_, output_rows);
  const auto outputs = static_cast<int>(output_rows_.size());
  const Rows picked{Activation<float>(offsets_.picked), residual_.width};
  for (int first = 0; first < outputs; first += limits_.sampled_rows) {
    const int rows = std::min(limits_.sampled_rows, outputs - first);
    SampledToken* out = Activation<SampledToken>(offsets_.sampled) + first;
    if (vocabulary_.has_head()) {
      context_.backend.PickRows(rows, output_rows + first, residual_, picked);
    }
    Emit(rows, picked, output_places + first, out);
    if (!withholds_tokens) AppendTokens(rows, output_places + first, out);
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
  marks_.clear();
  image_chunks_.clear();
  output_places_.clear();
  output_rows_.clear();

  int next_single_row = 0;
  int next_run_row = single_rows;
  for (const internal::Chunk& chunk : step.chunks()) {
    int& row = chunk.rows() == 1 ? next_single_row : next_run_row;
    if (chunk.rows() > 1) runs_.push_back({row, chunk.rows(), {chunk.slot(), chunk.position()}});
    if (memory_.images && !chunk.images().empty()) image_chunks_.emplace_back(&chunk, row);
    for (const internal::Mark& mark : chunk.marks())
      marks_.push_back({row + mark.rows() - 1, mark.slot()});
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
  context_.backend.Replay(DecodeKey(rows, withholds_tokens),
                          [this, rows, withholds_tokens] { Decode(rows, withholds_tokens); });
}

void Executor::Decode(int rows, bool withholds_tokens) {
  const Batch batch = {rows, rows, places()};
  auto* out = Activation<SampledToken>(offsets_.sampled);
  Forward(flow_, batch);
  Emit(rows, residual_, places(), out);
  if (!withholds_tokens) AppendTokens(rows, places(), out);
  Follow(batch);
}

Pass Executor::PassOf(Relay& relay, const Batch& batch) const {
  return {.backend = context_.backend,
          .relay = relay,
          .batch = batch,
          .tokens = sequences_.tokens(),
          .kv = sequences_.kv(),
          .state = sequences_.state(),
          .residual = residual_,
          .working = {batch.rows, working_},
          .looked_up = looked_up_,
          .images = sequences_.images()};
}

void Executor::Forward(const Flow& flow, const Batch& batch) {
  sequences_.Halt(batch.single_rows, places());
  Relay relay(context_, flow, batch.rows, residual_);
  Pass pass = PassOf(relay, batch);
  pass.tiers = tiers();
  vocabulary_.Embed(pass, [this] { InsertImages(); });
  batch.window_marks != nullptr ? staggering_->Run(*model_, pass) : model_->Run(pass);
}

void Executor::InsertImages() {
  for (const auto& [chunk, row] : image_chunks_) {
    memory_.images->Insert(*chunk, {RowOf(residual_, row), residual_.width});
    context_.backend.WorkIn(scratch_, scratch_limits_);
  }
}

void Executor::Follow(const Batch& batch) {
  if (draft_head_ == nullptr) return;
  const Flow flow = DraftHead::FlowOn(context_.rank, false);
  Relay relay(context_, flow, batch.rows, residual_);
  draft_head_->Follow(PassOf(relay, batch));
}

void Executor::Draft(const internal::Drafting& drafting, Staging& staging) {
  Backend& backend = context_.backend;
  const std::span<std::byte> state = draft_head_->StateIn(sequences_.state(), drafting.slot());
  auto* kept = Activation<std::byte>(offsets_.kept_state);
  places_.clear();
  for (int i = 0; i < drafting.count(); ++i) {
    places_.push_back({drafting.slot(), drafting.position() + i});
  }
  staging.Upload<RowPlace>(places_, places());
  sequences_.SetTokens(places_.front(), std::array{drafting.token()}, staging);
  backend.Copy(state.data(), kept, std::ssize(state));
  for (int depth = 0; depth < drafting.count(); ++depth) ReplayGuess(depth);
  backend.Copy(kept, state.data(), std::ssize(state));
}

void Executor::ReplayGuess(int depth) {
  context_.backend.Replay(GuessKey(depth), [this, depth] { Guess(depth); });
}

// A guess is drawn with the noise that the model's token will have, so it is right more often.
void Executor::Guess(int depth) {
  Backend& backend = context_.backend;
  const Flow flow = DraftHead::FlowOn(context_.rank, true);
  const Rows logits{Activation<float>(offsets_.logits), limits_.vocabulary};
  const RowPlace* place = places() + depth;
  SampledToken* out = Activation<SampledToken>(offsets_.sampled) + depth;
  Relay relay(context_, flow, 1, residual_);
  draft_head_->Predict(PassOf(relay, {1, 1, place}), logits);
  backend.Sample(1, place, logits, sequences_.tokens(), sequences_.sampling(), out);
  backend.AppendTokens(1, place, out, sequences_.tokens());
}

void Executor::Emit(int rows, Rows hidden, const RowPlace* places, SampledToken* out) {
  const auto& [backend, collectives, rank] = context_;
  const Rows logits{Activation<float>(offsets_.logits), limits_.vocabulary};
  if (vocabulary_.has_head()) vocabulary_.Project(backend, rows, hidden, {rows, working_}, logits);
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
  if (samples() || flow_.tokens.involves(rank)) {
    backend.AppendTokens(rows, places, sampled, sequences_.tokens());
  }
}

}  // namespace yoke

#include "coordinator/scheduler/scheduler.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/architectures/flow.h"
#include "common/arithmetic.h"
#include "common/op_limits.h"
#include "common/status.h"
#include "coordinator/scheduler/expert_traffic.h"
#include "coordinator/scheduler/free_list.h"
#include "coordinator/scheduler/pipelining.h"

namespace yoke {

SchedulerLimits SchedulerLimits::For(const v1::Plan& plan) {
  SchedulerLimits limits{.context = plan.context(),
                         .slots = plan.parallel(),
                         .kv_pages = plan.kv_pages(),
                         .parked_pages = plan.parked_pages(),
                         .idle_pages = plan.idle_pages(),
                         .has_state = plan.has_state(),
                         .parked_states = plan.parked_states(),
                         .step_rows = plan.step_rows()};
  for (const v1::RankPlan& rank : plan.ranks()) {
    limits.vocabulary = std::max(limits.vocabulary, rank.vocabulary().end());
  }
  // A GPU's decode step is as short as a delay in waking the coordinator, so two wait behind it. A
  // CPU's steps are long, and each one that was sent past a stop or a cancellation is wasted.
  const bool on_gpus = plan.ranks(0).gpu() >= 0;
  limits.steps_ahead = on_gpus ? 3 : 2;
  limits.prompt_steps_ahead = on_gpus ? 2 : 1;
  // Decoding streams pause for a whole chunk, but smaller chunks would leave each expert few rows.
  limits.prompt_rows_beside_decoding = on_gpus ? 2048 : 128;
  limits.stages = FlowOf(plan).stages;
  limits.fewest_pipelined_rows = FewestPipelinedRows(on_gpus);
  // On a GPU, a reused start would change the kernels that compute the rest.
  limits.reuses_prefixes = !plan.exact() || (!on_gpus && plan.own_rows() == 0);
  if (plan.speculate() == "on" || plan.speculate() == "auto") {
    // Two windows in flight share the spare slots.
    const int rows = limits.has_state && limits.stages > 1 ? kMostWindowRows / 2 : kMostWindowRows;
    const int step_rows = plan.own_rows() > 0 ? plan.own_rows() : plan.step_rows();
    limits.drafts = {std::min(rows, step_rows) - 1, plan.speculate() == "on",
                     !plan.draft_head().empty() && step_rows >= kMostWindowRows};
  }
  return limits;
}

Scheduler::Scheduler(const SchedulerLimits& limits, std::vector<v1::PromptOption> prompt_options,
                     SummarySink on_end, SchedulerStatus totals)
    : limits_(limits),
      free_slots_(FreeList(limits.slots)),
      cache_(limits.kv_pages, limits.parked_pages),
      states_(limits.slots, limits.reuses_prefixes ? limits.parked_states : 0),
      paths_(std::move(prompt_options)),
      speculator_(limits.drafts, limits.stages, limits.has_state),
      on_end_(std::move(on_end)),
      totals_(std::move(totals)) {
  YOKE_CHECK(limits.kv_pages >= DivideUp(limits.context, kPageTokens));
  YOKE_CHECK(limits.step_rows >= limits.slots);
}

void Scheduler::Add(RequestId id, TokenRequest request, TokenSink sink) {
  sequences_.emplace(id, Sequence(std::move(request), std::move(sink), limits_.vocabulary,
                                  limits_.context, limits_.reuses_prefixes, limits_.has_state));
  summaries_[id].id = id;
  queued_.insert(id);
  ForgetIfEnded(id);
}

void Scheduler::Cancel(RequestId id) {
  if (!sequences_.contains(id)) return;
  sequences_.at(id).End(Ending::kCancelled);
  ForgetIfEnded(id);
}

void Scheduler::FailAll(const absl::Status& failure) {
  in_flight_.clear();
  while (!sequences_.empty()) {
    auto& [id, sequence] = *sequences_.begin();
    sequence.End(Ending::kFailed, failure);
    ForgetIfEnded(id);
  }
}

std::optional<internal::Step> Scheduler::NextStep() {
  const int steps_ahead = std::max(limits_.steps_ahead, RunsInLockStep() ? 1 : limits_.stages + 1);
  if (std::ssize(in_flight_) >= steps_ahead) return std::nullopt;
  Sketch sketch;
  sketch.sent.decodes_alone = DecodesAlone();
  if (!Speculate(sketch)) {
    states_.EndWindows();
    AddDecodeRows(sketch);
    AddPromptRows(sketch);
  }
  if (sketch.sent.chunks.empty()) return std::nullopt;

  sketch.step.set_withholds_tokens(sketch.sent.guesses > 0 || !RunsInLockStep());
  // One page a step, so that the copies cost little, and only while there is work for the experts.
  if (limits_.idle_pages > 0) cache_.Thin(limits_.idle_pages, sketch.step);
  cache_.ReportFreed(sketch.step);
  states_.Finish(sketch.step);
  for (const SentChunk& chunk : sketch.sent.chunks) {
    Sequence& sequence = sequences_.at(chunk.id);
    if (sketch.step.withholds_tokens()) sequence.NoteWithholding();
    cache_.Share(sequence.computed(), running_.at(chunk.id).pages);
    if (!sequence.has_rows_left()) ReleaseSlot(chunk.id, true);
  }
  sketch.sent.number = totals_.steps++;
  sketch.step.set_number(sketch.sent.number);
  in_flight_.push_back(std::move(sketch.sent));
  return std::move(sketch.step);
}

// Such a sequence leaves the other stages nothing to do, so the ranks may as well wait for its
// tokens, which spares them the way through the coordinator.
bool Scheduler::DecodesAlone() const {
  if (running_.size() != 1 || (!queued_.empty() && CanAdmit(*queued_.begin()))) return false;
  const Sequence& sequence = *running_.begin()->second.sequence;
  return sequence.prompt_rows_left() == 0 && sequence.has_rows_left();
}

bool Scheduler::Speculate(Sketch& sketch) {
  if (limits_.drafts.tokens == 0) return false;
  // Void steps come last, and nothing waits for them.
  const SentStep* last =
      in_flight_.empty() || in_flight_.back().is_void ? nullptr : &in_flight_.back();
  const bool verifies = last != nullptr && last->guesses > 0;
  if (last != nullptr && last->drafts) return true;
  if (!sketch.sent.decodes_alone) {
    speculator_.Interrupt();
    return verifies;
  }
  Lease& lease = running_.begin()->second;
  if (verifies) {
    const bool has_idle_stage = std::ssize(in_flight_) < limits_.stages;
    if (has_idle_stage) AddWindow(speculator_.FollowUp(*lease.sequence, lease.drafter), sketch);
    return true;
  }
  const Speculator::Move move = speculator_.Open(*lease.sequence, lease.drafter);
  if (last == nullptr) {  // Otherwise the guesses would lag behind the ranks, so those run dry.
    AddDrafting(move.head_tokens, sketch);
    AddWindow(move.guesses, sketch);
  }
  return !move.is_plain();
}

// For these two there are enough pages, as no other sequence holds one.

void Scheduler::AddDrafting(int tokens, Sketch& sketch) {
  if (tokens == 0) return;
  auto& [id, lease] = *running_.begin();
  internal::Drafting& drafting = *sketch.step.mutable_drafting();
  drafting.set_slot(lease.slot);
  drafting.set_position(lease.sequence->rows_sent());
  drafting.set_token(lease.sequence->tokens().back());
  drafting.set_count(tokens);
  cache_.Extend(drafting.position() + tokens, lease.slot, lease.pages, sketch.step);
  sketch.sent.chunks.push_back({id, tokens});
  sketch.sent.drafts = true;
}

void Scheduler::AddWindow(std::span<const int32_t> guesses, Sketch& sketch) {
  if (guesses.empty()) return;
  auto& [id, lease] = *running_.begin();
  const bool follows = !lease.sequence->guesses().empty();
  internal::Chunk window = lease.sequence->NextWindow(lease.slot, guesses);
  if (limits_.has_state) states_.MarkEachRow(window, follows);
  AddChunk(id, std::move(window), sketch);
  sketch.sent.guesses = static_cast<int>(guesses.size());
  sketch.sent.overlaps = !in_flight_.empty();
}

int Scheduler::DecodeGroupRows() const {
  const auto decoding = std::ranges::count_if(
      running_, [](const auto& entry) { return entry.second.sequence->prompt_rows_left() == 0; });
  return DivideUp(static_cast<int>(decoding), limits_.stages);
}

int Scheduler::PromptChunkRows(const Sequence& sequence) const {
  if (limits_.stages == 1) return limits_.step_rows;
  return PipelinedRows(sequence.known_rows(), limits_.stages, limits_.fewest_pipelined_rows);
}

// Oldest first, so that a sequence that is preempted has no row in this step.
void Scheduler::AddDecodeRows(Sketch& sketch) {
  const int group_rows = DecodeGroupRows();
  for (auto next = running_.begin(); next != running_.end() && sketch.rows < group_rows; ++next) {
    auto& [id, lease] = *next;
    if (lease.sequence->prompt_rows_left() > 0 || lease.sequence->awaits_token()) continue;
    while (lease.sequence->rows_sent() == lease.pages.size() * kPageTokens &&
           cache_.available() == 0) {
      if (!finishing_.empty()) return;  // Their pages come back within a few steps.
      const bool is_youngest = id == running_.rbegin()->first;
      PreemptYoungest();
      if (is_youngest) return;
    }
    AddRows(id, 1, sketch);
  }
}

void Scheduler::AddPromptRows(Sketch& sketch) {
  const int64_t prompt_steps =
      std::ranges::count_if(in_flight_, [](const SentStep& step) { return step.prompt_rows > 0; });
  if (prompt_steps >= limits_.prompt_steps_ahead + limits_.stages - 1) return;
  int budget = limits_.step_rows - sketch.rows;
  if (sketch.rows > 0) budget = std::min(budget, limits_.prompt_rows_beside_decoding);
  if (budget == 0) return;
  AdmitQueued(sketch);
  std::vector<RequestId> prompts = PromptsUnderWay();
  if (prompts.empty()) return;
  const auto rows_left = [&](RequestId id) { return sequences_.at(id).prompt_rows_left(); };
  const RequestId oldest = prompts.front();
  budget = paths_.has_options() ? ChoosePath(prompts, budget, sketch)
                                : std::min(budget, PromptChunkRows(sequences_.at(oldest)));
  int promised = std::min(DivideUp(budget, 2), rows_left(oldest));
  std::ranges::stable_sort(prompts, {}, rows_left);
  for (const RequestId id : prompts) {
    if (id == oldest) promised = 0;
    const int rows = std::min(rows_left(id), budget - promised);
    if (rows == 0) continue;
    AddRows(id, rows, sketch);
    budget -= rows;
    sketch.sent.prompt_rows += rows;
    totals_.prompt_tokens += rows;
    RequestSummary& summary = summaries_.at(id);
    summary.prompt_tokens += rows;
    summary.tiers.path = totals_.tiers.path;
    summary.tiers.chunk_rows = std::max(summary.tiers.chunk_rows, totals_.tiers.chunk_rows);
  }
}

// A step has one path, so each admission chooses anew for all prompts, and so does the start or the
// end of decoding beside them. Returns the rows to run.
int Scheduler::ChoosePath(const std::vector<RequestId>& prompts, int budget, Sketch& sketch) {
  constexpr int kShortPrefix = 4096;
  const bool is_beside_decoding = sketch.rows > 0;
  int tokens = 0;
  int longest_prefix = 0;
  for (const RequestId id : prompts) {
    tokens += std::min(sequences_.at(id).prompt_rows_left(), limits_.context - tokens);
    longest_prefix = std::max(longest_prefix, sequences_.at(id).rows_sent());
  }
  if (sketch.step.admissions_size() > 0 || episode_->is_beside_decoding != is_beside_decoding) {
    episode_ = std::make_shared<Episode>(
        Episode{paths_.Choose(tokens, budget), is_beside_decoding, longest_prefix <= kShortPrefix});
  }
  const PathChooser::Choice& choice = episode_->choice;
  const int rows =
      std::clamp(choice.most_rows - sketch.rows, 0, std::min(budget, choice.chunk_rows));
  const bool is_tiny = sketch.rows + choice.tokens <= kMostRowsWithoutWaves;
  if (rows < choice.chunk_rows || is_tiny) episode_->is_as_predicted = false;
  totals_.tiers.path = is_tiny ? v1::PROMPT_PATH_CPU : choice.path;
  totals_.tiers.chunk_rows = rows;
  sketch.step.set_path(totals_.tiers.path);
  sketch.sent.episode = episode_;
  return rows;
}

void Scheduler::TimeEpisode(const SentStep& step, double seconds) {
  Episode& episode = *step.episode;
  episode.reported_rows += step.prompt_rows;
  episode.seconds += seconds;
  if (episode.is_as_predicted && episode.reported_rows == episode.choice.tokens) {
    paths_.Learn(episode.choice, episode.seconds);
  }
}

std::vector<RequestId> Scheduler::PromptsUnderWay() const {
  std::vector<RequestId> prompts;
  for (const auto& [id, lease] : running_) {
    if (lease.sequence->prompt_rows_left() > 0) prompts.push_back(id);
  }
  return prompts;
}

// Whether a running prompt is yet to compute a whole page of this one.
bool Scheduler::AwaitsSharedPrefix(RequestId id) const {
  if (limits_.has_state) return false;  // That page would have no checkpoint.
  const PageCache::Tokens tokens = sequences_.at(id).reusable();
  return std::ranges::any_of(PromptsUnderWay(), [&](RequestId other) {
    const Sequence& sequence = sequences_.at(other);
    const auto common = std::ranges::mismatch(tokens, sequence.reusable()).in1 - tokens.begin();
    return common / kPageTokens > sequence.rows_sent() / kPageTokens &&
           common / kPageTokens > cache_.Find(tokens).rows / kPageTokens;
  });
}

bool Scheduler::CanAdmit(RequestId id) const {
  const Sequence& sequence = sequences_.at(id);
  if (free_slots_.empty() || sequence.awaits_outputs()) return false;
  // A spare page for each running sequence keeps the newcomer from being preempted at once.
  const int64_t pages = DivideUp(sequence.known_rows(), kPageTokens) + std::ssize(running_);
  return pages <= cache_.available() ||
         pages - cache_.Find(Resumable(sequence)).pages_in_use <= cache_.available();
}

// With state, that ends at a checkpoint whose pages PageCache::Reuse is sure to find room for.
PageCache::Tokens Scheduler::Resumable(const Sequence& sequence) const {
  PageCache::Tokens tokens = sequence.reusable();
  if (!limits_.has_state) return tokens;
  tokens = tokens.first(states_.Find(tokens.first(cache_.Find(tokens).rows)));
  const int pages =
      static_cast<int>(tokens.size()) / kPageTokens - cache_.Find(tokens).pages_in_use;
  return tokens.first(pages + 2 <= cache_.available() ? tokens.size() : 0);
}

// Where the prompt parts from all earlier ones, others may part too, as after a system prompt.
std::vector<int> Scheduler::PlanMarks(const Sequence& sequence, int reused_rows) const {
  if (!states_.has_room()) return {};
  std::vector<int> marks = sequence.Boundaries();
  const int known_rows = cache_.Find(sequence.reusable()).rows;
  if (known_rows >= reused_rows + kPageTokens && std::ranges::count(marks, known_rows) == 0) {
    marks.insert(std::ranges::lower_bound(marks, known_rows), known_rows);
  }
  std::erase_if(marks, [&](int position) { return position <= reused_rows; });
  return marks;
}

void Scheduler::AdmitQueued(Sketch& sketch) {
  for (auto next = queued_.begin(); next != queued_.end() && !free_slots_.empty();) {
    const RequestId id = *next++;
    if (AwaitsSharedPrefix(id)) continue;
    if (!CanAdmit(id)) return;
    Admit(id, sketch);
  }
}

void Scheduler::Admit(RequestId id, Sketch& sketch) {
  queued_.erase(id);
  Sequence& sequence = sequences_.at(id);
  Lease& lease = running_[id] = {.sequence = &sequence, .slot = TakeFrom(free_slots_)};
  const PageCache::Tokens resumable = Resumable(sequence);
  lease.marks = PlanMarks(sequence, static_cast<int>(resumable.size()));
  const int reused_rows = cache_.Reuse(resumable, lease.pages, sketch.step);
  YOKE_CHECK(!limits_.has_state || reused_rows == std::ssize(resumable));
  states_.Load(resumable, lease.slot);
  if (!sequence.was_admitted()) totals_.cached_tokens += reused_rows;
  *sketch.step.add_admissions() = sequence.Admit(lease.slot, reused_rows);
  cache_.Extend(sequence.known_rows(), lease.slot, lease.pages, sketch.step);
}

void Scheduler::AddRows(RequestId id, int rows, Sketch& sketch) {
  Lease& lease = running_.at(id);
  internal::Chunk chunk = lease.sequence->NextChunk(lease.slot, rows);
  while (!lease.marks.empty() && lease.marks.front() <= lease.sequence->rows_sent()) {
    const int mark = lease.marks.front();
    states_.Mark(lease.sequence->computed().first(mark), chunk, lease.sequence->OpensTurnAt(mark));
    lease.marks.erase(lease.marks.begin());
  }
  AddChunk(id, std::move(chunk), sketch);
}

void Scheduler::AddChunk(RequestId id, internal::Chunk chunk, Sketch& sketch) {
  Lease& lease = running_.at(id);
  cache_.Extend(lease.sequence->rows_sent(), lease.slot, lease.pages, sketch.step);
  sketch.sent.chunks.push_back({id, chunk.outputs()});
  sketch.rows += chunk.rows();
  if (episode_ && !chunk.images().empty()) episode_->is_as_predicted = false;
  *sketch.step.add_chunks() = std::move(chunk);
}

void Scheduler::PreemptYoungest() {
  const RequestId id = running_.rbegin()->first;
  Release(id);
  queued_.insert(id);
  ++totals_.preemptions;
}

void Scheduler::ReleaseSlot(RequestId id, bool keeps_state) {
  auto held = running_.extract(id);
  if (held.empty()) return;
  Lease& lease = held.mapped();
  if (keeps_state) lease.checkpoint = states_.Save(lease.slot);
  states_.Free(lease.slot);
  free_slots_.push_back(lease.slot);
  finishing_.insert(std::move(held));
}

void Scheduler::Release(RequestId id) {
  const Sequence& sequence = sequences_.at(id);
  const PageCache::Tokens computed = sequence.computed();
  const bool has_checkpoint = sequence.is_state_known() && !computed.empty();
  ReleaseSlot(id, has_checkpoint);
  const auto held = finishing_.extract(id);
  if (held.empty()) return;
  cache_.Release(computed, held.mapped().pages);
  if (const std::optional<int> checkpoint = held.mapped().checkpoint) {
    states_.Name(*checkpoint, computed.first(has_checkpoint ? computed.size() : 0));
  }
}

void Scheduler::ForgetIfEnded(RequestId id) {
  if (!sequences_.at(id).ended()) return;
  Release(id);
  RequestSummary summary = std::move(summaries_.extract(id).mapped());
  summary.generated_tokens = sequences_.at(id).generated();
  if (on_end_) on_end_(summary);
  queued_.erase(id);
  sequences_.erase(id);
}

absl::Status Scheduler::Report(const internal::StepReport& report) {
  if (in_flight_.empty() || in_flight_.front().number != report.number()) {
    return absl::InternalError(
        absl::StrFormat("the ranks reported step %d out of turn", report.number()));
  }
  const SentStep sent = std::move(in_flight_.front());
  in_flight_.pop_front();
  int expected = 0;
  for (const SentChunk& chunk : sent.chunks) expected += chunk.outputs;
  if (report.outputs_size() != expected) {
    return absl::InternalError(absl::StrFormat("the ranks reported %d tokens for step %d, not %d",
                                               report.outputs_size(), sent.number, expected));
  }

  if (sent.episode) TimeEpisode(sent, report.seconds());
  AddTraffic(report.traffic(), totals_.tiers.traffic);
  std::span<const internal::OutputToken* const> rest(report.outputs().data(), expected);
  for (const SentChunk& chunk : sent.chunks) {
    if (sequences_.contains(chunk.id)) Receive(sent, report, chunk.id, rest.first(chunk.outputs));
    rest = rest.subspan(chunk.outputs);
  }
  return absl::OkStatus();
}

void Scheduler::Receive(const SentStep& sent, const internal::StepReport& report, RequestId id,
                        std::span<const internal::OutputToken* const> outputs) {
  Sequence& sequence = sequences_.at(id);
  if (sent.drafts) return speculator_.TakeDraft(sequence, report, totals_.drafts);
  AddTraffic(report.traffic(), summaries_.at(id).tiers.traffic);
  const int generated_before = sequence.generated();
  const int rows_before = sequence.rows_sent();
  if (!sent.is_void) sequence.Receive(outputs);
  const int tokens = sequence.generated() - generated_before;
  totals_.generated_tokens += tokens;
  if (sent.decodes_alone) {
    speculator_.Learn(report, {sent.guesses, tokens, sent.overlaps}, totals_.drafts);
  }
  if (sequence.rows_sent() < rows_before) {
    for (SentStep& later : in_flight_) later.is_void = true;
    if (limits_.has_state && tokens > 0) {
      states_.Rewind(running_.at(id).slot, sequence.rows_sent() - 1);
    }
  }
  ForgetIfEnded(id);
}

std::set<RequestId> Scheduler::RequestsInFlight() const {
  std::set<RequestId> ids;
  for (const SentStep& step : in_flight_) {
    for (const SentChunk& chunk : step.chunks) ids.insert(chunk.id);
  }
  return ids;
}

SchedulerStatus Scheduler::status() const {
  SchedulerStatus status = totals_;
  status.queued = static_cast<int>(queued_.size());
  status.running = static_cast<int>(sequences_.size()) - status.queued;
  status.kv_pages_used = limits_.kv_pages - cache_.available();
  return status;
}

}  // namespace yoke

#include "coordinator/scheduler/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/architectures/flow.h"
#include "common/arithmetic.h"
#include "common/op_limits.h"
#include "common/status.h"

namespace yoke {
namespace {

// Taken from the back, so the lowest numbers are used first and again, and the rest of a CPU
// rank's KV memory is not touched until it is needed.
std::vector<int> FreeList(int count) {
  std::vector<int> list(count);
  std::iota(list.rbegin(), list.rend(), 0);
  return list;
}

int TakeFrom(std::vector<int>& list) {
  const int taken = list.back();
  list.pop_back();
  return taken;
}

}  // namespace

SchedulerLimits SchedulerLimits::For(const v1::Plan& plan) {
  SchedulerLimits limits{.context = plan.context(),
                         .slots = plan.parallel(),
                         .kv_pages = plan.kv_pages(),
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
  limits.fewest_pipelined_rows = on_gpus ? 512 : 32;
  return limits;
}

Scheduler::Scheduler(const SchedulerLimits& limits)
    : limits_(limits), free_slots_(FreeList(limits.slots)), free_pages_(FreeList(limits.kv_pages)) {
  YOKE_CHECK(limits.kv_pages >= DivideUp(limits.context, kPageTokens));
  YOKE_CHECK(limits.step_rows >= limits.slots);
}

void Scheduler::Add(RequestId id, TokenRequest request, TokenSink sink) {
  sequences_.emplace(
      id, Sequence(std::move(request), std::move(sink), limits_.vocabulary, limits_.context));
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
  Draft draft;
  AddDecodeRows(draft);
  const int64_t prompt_steps = std::ranges::count_if(in_flight_, &SentStep::has_prompt_rows);
  if (prompt_steps < limits_.prompt_steps_ahead + limits_.stages - 1) AddPromptRows(draft);
  if (draft.rows == 0) return std::nullopt;

  draft.step.set_withholds_tokens(!RunsInLockStep());
  for (const SentChunk& chunk : draft.sent.chunks) {
    Sequence& sequence = sequences_.at(chunk.id);
    if (draft.step.withholds_tokens()) sequence.NoteWithholding();
    if (!sequence.has_rows_left()) Release(chunk.id);
  }
  draft.sent.number = totals_.steps++;
  draft.step.set_number(draft.sent.number);
  in_flight_.push_back(std::move(draft.sent));
  return std::move(draft.step);
}

// A sequence that decodes alone leaves the other stages nothing to do, so the ranks may as well
// wait for its tokens, which spares them the way through the coordinator.
bool Scheduler::RunsInLockStep() const {
  if (limits_.stages == 1) return true;
  if (running_.size() != 1 || (!queued_.empty() && CanAdmit(*queued_.begin()))) return false;
  const Sequence& sequence = *running_.begin()->second.sequence;
  return sequence.prompt_rows_left() == 0 && sequence.has_rows_left();
}

int Scheduler::DecodeGroupRows() const {
  const auto decoding = std::ranges::count_if(
      running_, [](const auto& entry) { return entry.second.sequence->prompt_rows_left() == 0; });
  return DivideUp(static_cast<int>(decoding), limits_.stages);
}

// Stages idle while a pipeline fills and drains, but small chunks leave each expert few rows.
int Scheduler::PromptChunkRows(const Sequence& sequence) const {
  constexpr int kChunksPerStage = 2;
  if (limits_.stages == 1) return limits_.step_rows;
  return std::max(DivideUp(sequence.known_rows(), kChunksPerStage * limits_.stages),
                  limits_.fewest_pipelined_rows);
}

// Oldest first, so that a sequence that is preempted has no row in this step.
void Scheduler::AddDecodeRows(Draft& draft) {
  const int group_rows = DecodeGroupRows();
  for (auto next = running_.begin(); next != running_.end() && draft.rows < group_rows; ++next) {
    auto& [id, lease] = *next;
    if (lease.sequence->prompt_rows_left() > 0 || lease.sequence->awaits_token()) continue;
    const int rows = lease.sequence->rows_sent() + 1;
    while (MissingPages(lease, rows) > std::ssize(free_pages_)) {
      const bool is_youngest = id == running_.rbegin()->first;
      PreemptYoungest();
      if (is_youngest) return;
    }
    GrantPages(lease, rows, draft);
    AddChunk(id, 1, draft);
  }
}

void Scheduler::AddPromptRows(Draft& draft) {
  int budget = limits_.step_rows - draft.rows;
  if (draft.rows > 0) budget = std::min(budget, limits_.prompt_rows_beside_decoding);
  const auto add_rows_of = [&](RequestId id) {
    const Sequence& sequence = sequences_.at(id);
    if (sequence.prompt_rows_left() == 0 || budget == 0) return;
    budget = std::min(budget, PromptChunkRows(sequence));
    const int rows = std::min(sequence.prompt_rows_left(), budget);
    AddChunk(id, rows, draft);
    budget -= rows;
    totals_.prompt_tokens += rows;
    draft.sent.has_prompt_rows = true;
  };
  for (const auto& [id, lease] : running_) add_rows_of(id);
  while (budget > 0 && !queued_.empty() && CanAdmit(*queued_.begin())) {
    const RequestId id = *queued_.begin();
    Admit(id, draft);
    add_rows_of(id);
  }
}

bool Scheduler::CanAdmit(RequestId id) const {
  const Sequence& sequence = sequences_.at(id);
  // A spare page for each running sequence keeps the newcomer from being preempted at once.
  const int64_t pages = DivideUp(sequence.known_rows(), kPageTokens) + std::ssize(running_);
  return !free_slots_.empty() && !sequence.awaits_outputs() && pages <= std::ssize(free_pages_);
}

void Scheduler::Admit(RequestId id, Draft& draft) {
  queued_.erase(id);
  Sequence& sequence = sequences_.at(id);
  Lease& lease = running_[id] = {.sequence = &sequence, .slot = TakeFrom(free_slots_)};
  *draft.step.add_admissions() = sequence.Admit(lease.slot);
  GrantPages(lease, sequence.known_rows(), draft);
}

void Scheduler::AddChunk(RequestId id, int rows, Draft& draft) {
  const Lease& lease = running_.at(id);
  const internal::Chunk& chunk = *draft.step.add_chunks() =
      lease.sequence->NextChunk(lease.slot, rows);
  draft.sent.chunks.push_back({id, chunk.outputs()});
  draft.rows += rows;
}

int Scheduler::MissingPages(const Lease& lease, int rows) {
  return DivideUp(rows, kPageTokens) - static_cast<int>(lease.pages.size());
}

void Scheduler::GrantPages(Lease& lease, int rows, Draft& draft) {
  if (MissingPages(lease, rows) <= 0) return;
  internal::PageGrant& grant = *draft.step.add_grants();
  grant.set_slot(lease.slot);
  grant.set_first(static_cast<int>(lease.pages.size()));
  while (MissingPages(lease, rows) > 0) {
    grant.add_pages(lease.pages.emplace_back(TakeFrom(free_pages_)));
  }
}

void Scheduler::PreemptYoungest() {
  const RequestId id = running_.rbegin()->first;
  Release(id);
  queued_.insert(id);
  ++totals_.preemptions;
}

void Scheduler::Release(RequestId id) {
  const auto held = running_.extract(id);
  if (held.empty()) return;
  const Lease& lease = held.mapped();
  free_slots_.push_back(lease.slot);
  free_pages_.insert(free_pages_.end(), lease.pages.rbegin(), lease.pages.rend());
}

void Scheduler::ForgetIfEnded(RequestId id) {
  if (!sequences_.at(id).ended()) return;
  Release(id);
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

  std::span<const internal::OutputToken* const> rest(report.outputs().data(), expected);
  for (const SentChunk& chunk : sent.chunks) {
    if (const auto open = sequences_.find(chunk.id); open != sequences_.end()) {
      Sequence& sequence = open->second;
      const int generated_before = sequence.generated();
      sequence.Receive(rest.first(chunk.outputs));
      totals_.generated_tokens += sequence.generated() - generated_before;
      ForgetIfEnded(chunk.id);
    }
    rest = rest.subspan(chunk.outputs);
  }
  return absl::OkStatus();
}

SchedulerStatus Scheduler::status() const {
  SchedulerStatus status = totals_;
  status.queued = static_cast<int>(queued_.size());
  status.running = static_cast<int>(sequences_.size()) - status.queued;
  status.kv_pages_used = limits_.kv_pages - static_cast<int>(free_pages_.size());
  return status;
}

}  // namespace yoke

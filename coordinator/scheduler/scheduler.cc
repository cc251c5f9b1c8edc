#include "coordinator/scheduler/scheduler.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"
#include "common/base/status.h"
#include "coordinator/scheduler/expert_traffic.h"
#include "coordinator/scheduler/speculative_step.h"

namespace yoke {

Scheduler::Scheduler(const SchedulerLimits& limits, std::vector<v1::PromptOption> prompt_options,
                     SummarySink on_end, DiskCache* disk)
    : limits_(limits),
      on_end_(std::move(on_end)),
      disk_(disk),
      builder_(std::make_unique<StepBuilder>(limits_, disk_)),
      pipeline_(limits_),
      prefill_(limits_, std::move(prompt_options)),
      speculator_(limits.drafts, limits.stages, limits.has_state) {
  YOKE_CHECK(limits.kv_pages >= DivideUp(limits.context, kPageTokens));
  YOKE_CHECK(limits.step_rows >= limits.slots);
}

void Scheduler::Add(RequestId id, TokenRequest request, TokenSink sink) {
  const ContentHash model_key = disk_ != nullptr ? disk_->key() : ContentHash();
  Settle(queue_.Add(id, Sequence(std::move(request), std::move(sink), limits_, model_key)));
}

void Scheduler::Cancel(RequestId id) {
  if (OpenRequest* request = queue_.Find(id)) End(*request, Ending::kCancelled);
}

void Scheduler::SetPaused(RequestId id, bool paused) {
  if (OpenRequest* request = queue_.Find(id)) request->is_paused = paused;
}

std::optional<internal::Step> Scheduler::NextStep() {
  const OpenRequest* suspect = queue_.Suspect();
  // While draft tokens are in flight, a slot's state may yet be rolled back.
  if (pipeline_.last_kind().value_or(StepKind::kPlain) == StepKind::kPlain) Preempt(suspect);
  if (suspect != nullptr &&
      std::ranges::any_of(pipeline_.Requests(), [&](RequestId id) { return id != suspect->id; })) {
    return std::nullopt;
  }
  const RequestList decoders = SteadyDecoders();
  if (!pipeline_.HasRoom(builder_->running(), limits_.stages == 1 || !decoders.empty())) {
    return std::nullopt;
  }
  AddTransfers();
  SentStep sent;
  if (limits_.drafts.tokens == 0 ||
      !Speculate(speculator_, decoders, limits_.stages, {pipeline_, *builder_, sent})) {
    builder_->EndVerification();
    AddDecodeTokens(sent);
    AddPrefillChunks(sent);
  }
  if (!decoders.empty() && sent.prefill_rows == 0 && sent.kind != StepKind::kMtpDraft) {
    sent.speculating = static_cast<int>(sent.chunks.size());
  }
  const bool has_work = !sent.chunks.empty() || !builder_->next_step().admissions().empty();
  // Transfers ride along with other work. A step of their own must not come between a verify batch
  // and what follows it, so it waits for an empty pipeline. The last reply's checkpoint gets one
  // too, or the next prompt would wait for that copy.
  const bool has_copies =
      builder_->has_transfers() ||
      (builder_->running().empty() && !builder_->next_step().state_copies().empty());
  if (!has_work && !(has_copies && pipeline_.size() == 0)) return std::nullopt;
  return Send(std::move(sent));
}

void Scheduler::Preempt(const OpenRequest* suspect) {
  for (OpenRequest* request : RequestList(builder_->running())) {
    if (!RequestQueue::MayRun(*request, suspect)) Suspend(*request);
  }
  for (;; ++totals_.preemptions) {
    OpenRequest* victim =
        LacksPagesToDecode() ? &RequestQueue::Victim(builder_->running()) : UnfairHolder();
    if (victim == nullptr) return;
    Suspend(*victim);
  }
}

// The pages of draining requests come back within a few steps, so those are waited for.
bool Scheduler::LacksPagesToDecode() const {
  const int64_t pages = std::ranges::count_if(builder_->running(), [](const OpenRequest* request) {
    return request->sequence.can_decode() && request->needs_page();
  });
  return pages > builder_->available_pages() && !builder_->has_draining_requests();
}

// A request that keeps out the next in line, though its group would still have as many slots
// without it. Null if there is none.
OpenRequest* Scheduler::UnfairHolder() {
  const RequestList& running = builder_->running();
  if (running.empty()) return nullptr;
  OpenRequest& victim = RequestQueue::Victim(running);
  const int slots = RequestQueue::SlotsOfGroup(victim, running);
  const bool awaits_pages = builder_->has_free_slot() && builder_->has_draining_requests();
  const OpenRequest* next = slots < 2 || awaits_pages ? nullptr : NextInLine();
  const bool is_unfair = next != nullptr && RequestQueue::SlotsOfGroup(*next, running) + 2 <= slots;
  return is_unfair && !builder_->CanAdmit(next->sequence) ? &victim : nullptr;
}

// No other request is admitted before this one, so that a large one is not kept out for ever.
OpenRequest* Scheduler::NextInLine() {
  for (OpenRequest* request : queue_.Candidates(builder_->running())) {
    if (!builder_->AwaitsSharedPrefix(request->sequence)) return request;
  }
  return nullptr;
}

// The running requests, if they are few enough to speculate, all decode, and no other can join
// them. In a pipeline that is only one, since several keep the stages busy as micro-batches.
RequestList Scheduler::SteadyDecoders() {
  const RequestList& running = builder_->running();
  if (std::ssize(running) > (limits_.stages > 1 ? 1 : limits_.drafts.sequences)) return {};
  for (const OpenRequest* request : running) {
    if (!request->sequence.is_decoding() || !request->sequence.has_rows_left()) return {};
    if (!RequestQueue::MayRun(*request, queue_.Suspect())) return {};
  }
  const OpenRequest* next = !running.empty() && builder_->has_free_slot() ? NextInLine() : nullptr;
  return next != nullptr && builder_->CanAdmit(next->sequence) ? RequestList() : running;
}

void Scheduler::AdmitWaiting() {
  while (builder_->has_free_slot()) {
    OpenRequest* request = NextInLine();
    if (request == nullptr || !builder_->CanAdmit(request->sequence)) return;
    const int reused_rows = builder_->Admit(*request);
    if (request->sequence.admissions() == 1) totals_.cached_tokens += reused_rows;
    queue_.NoteAdmission(*request);
    prefill_.NoteAdmission();
  }
}

void Scheduler::AddTransfers() {
  for (OpenRequest* request : builder_->running()) {
    const int rows = builder_->AdvanceRestore(*request);
    restored_tokens_ += rows;
    if (request->sequence.admissions() == 1) totals_.cached_tokens += rows;
  }
  builder_->ExportNodes(is_flushing_);
}

void Scheduler::AddDecodeTokens(SentStep& sent) {
  const RequestList& running = builder_->running();
  const int64_t decoding = std::ranges::count_if(
      running, [](const OpenRequest* request) { return request->sequence.is_decoding(); });
  const auto micro_batch = DivideUp<int64_t>(decoding, limits_.stages);
  for (OpenRequest* request : running) {
    if (std::ssize(sent.chunks) == micro_batch) return;
    if (!request->sequence.can_decode()) continue;
    if (request->needs_page() && builder_->available_pages() == 0) continue;
    sent.chunks.push_back({request->id, builder_->AddRows(*request, 1).outputs()});
  }
}

void Scheduler::AddPrefillChunks(SentStep& sent) {
  const auto decode_rows = static_cast<int>(sent.chunks.size());
  if (!pipeline_.HasRoomForPrefill() || prefill_.Budget(decode_rows) == 0) return;
  AdmitWaiting();
  // A restore is a prefill at many times the speed, but only while steps are short, since each one
  // holds transfer buffers until it is reported.
  if (builder_->is_restoring()) return;
  const PrefillPlanner::Plan plan = prefill_.Divide(builder_->running(), decode_rows);
  sent.trial = plan.trial;
  if (plan.trial != nullptr) {
    totals_.tiers.path = plan.path;
    totals_.tiers.chunk_rows = plan.chunk_rows;
  }
  for (const auto& [request, rows] : plan.chunks) {
    const internal::Chunk& chunk = builder_->AddRows(*request, rows);
    if (plan.trial != nullptr && !chunk.images().empty()) plan.trial->is_representative = false;
    sent.chunks.push_back({request->id, chunk.outputs()});
    sent.prefill_rows += rows;
    totals_.prompt_tokens += rows;
    RequestSummary& summary = request->summary;
    summary.prompt_tokens += rows;
    summary.tiers.path = plan.path;
    summary.tiers.chunk_rows = std::max(summary.tiers.chunk_rows, plan.chunk_rows);
  }
}

// A lone decoder leaves the other stages nothing to do, so they may as well wait for its tokens,
// which spares those the way through the coordinator.
internal::Step Scheduler::Send(SentStep sent) {
  const bool in_lock_step = limits_.stages == 1 || !SteadyDecoders().empty();
  internal::Step step = builder_->TakeStep();
  sent.transfers = builder_->TakeTransfers();
  step.set_has_transfers(!sent.transfers.empty());
  step.set_number(sent.number = totals_.steps++);
  step.set_withholds_tokens(sent.kind == StepKind::kVerify || !in_lock_step);
  if (sent.trial != nullptr) step.set_path(totals_.tiers.path);
  for (const SentStep::Chunk& chunk : sent.chunks) {
    OpenRequest& request = *queue_.Find(chunk.id);
    if (step.withholds_tokens()) request.sequence.NoteWithholding();
    if (request.sequence.has_rows_left()) continue;
    builder_->ReleaseSlot(request, queue_.IsLastSample(request));
  }
  pipeline_.Push(std::move(sent));
  return step;
}

absl::Status Scheduler::Report(const internal::StepReport& report) {
  ASSIGN_OR_RETURN(const SentStep sent, pipeline_.Pop(report));
  for (const std::shared_ptr<Transfer>& transfer : sent.transfers) {
    if (transfer->state == Transfer::State::kExporting) disk_->StartWrite(transfer);
  }
  if (sent.trial != nullptr) prefill_.Learn(*sent.trial, sent.prefill_rows, report.seconds());
  AddTraffic(report.traffic(), totals_.tiers.traffic);
  if (sent.kind == StepKind::kMtpDraft) {
    ReceiveMtpDrafts(sent, report);
  } else {
    ReceiveChunks(sent, report);
  }
  return absl::OkStatus();
}

void Scheduler::ReceiveMtpDrafts(const SentStep& sent, const internal::StepReport& report) {
  const auto count = static_cast<int>(sent.chunks.size());
  for (int i = 0; i < report.outputs_size(); ++i) {
    OpenRequest* request = queue_.Find(sent.chunks[i % count].id);
    if (request == nullptr) continue;
    if (i < count) request->drafts.mtp = {request->sequence.tokens().size()};
    request->drafts.mtp.Add(report.outputs(i));
  }
  speculator_.LearnDrafting(report, sent.speculating, report.outputs_size() / count);
}

void Scheduler::ReceiveChunks(const SentStep& sent, const internal::StepReport& report) {
  Speculator::Outcome outcome = {.sequences = sent.speculating, .overlapped = sent.overlaps};
  Outputs rest(report.outputs().data(), report.outputs_size());
  for (const auto& [id, count, draft_tokens] : sent.chunks) {
    const Outputs outputs = std::exchange(rest, rest.subspan(count)).first(count);
    outcome.draft_tokens += draft_tokens;
    OpenRequest* request = queue_.Find(id);
    if (request == nullptr) continue;
    AddTraffic(report.traffic(), request->summary.tiers.traffic);
    outcome.is_constrained |= request->sequence.is_constrained();
    const int gained = Receive(*request, sent.kind == StepKind::kVoid ? Outputs() : outputs);
    outcome.gained_tokens += gained;
    if (gained > 0) outcome.accepted_tokens += draft_tokens - count + gained;
  }
  if (sent.speculating > 0) speculator_.Learn(report, outcome);
}

int Scheduler::Receive(OpenRequest& request, Outputs outputs) {
  Sequence& sequence = request.sequence;
  const int generated_before = sequence.generated();
  const int rows_before = sequence.rows_sent();
  sequence.Receive(outputs);
  const int gained = sequence.generated() - generated_before;
  totals_.generated_tokens += gained;
  request.suspicion.NoteOutputs(sequence.next_output());
  if (sequence.rows_sent() < rows_before) {
    pipeline_.VoidAll();
    if (gained > 0) builder_->RollBack(request);
  }
  Settle(request);
  return gained;
}

std::vector<MaskJob> Scheduler::TakeMaskJobs() {
  std::vector<MaskJob> jobs;
  for (OpenRequest* request : builder_->running()) {
    if (auto job = request->sequence.TakeMaskJob(request->id)) jobs.push_back(*std::move(job));
  }
  return jobs;
}

void Scheduler::SetMask(TokenMask mask) {
  OpenRequest* request = queue_.Find(mask.id);
  if (request == nullptr) return;
  request->mask_seconds = mask.seconds;
  request->sequence.SetMasks(std::move(mask.states));
  Settle(*request);
}

std::optional<double> Scheduler::MaskPatienceSeconds() const {
  for (const OpenRequest* request : builder_->running()) {
    if (pipeline_.IsHeldFor(*request)) return pipeline_.MaskPatienceSeconds();
  }
  return std::nullopt;
}

void Scheduler::StopWaitingForMasks() {
  for (OpenRequest* request : builder_->running()) {
    if (pipeline_.IsHeldFor(*request)) request->mask_seconds = HUGE_VAL;
  }
}

// Its state is saved, so that it resumes where it stopped even on a recurrent model.
void Scheduler::Suspend(OpenRequest& request) {
  builder_->ReleaseSlot(request, request.sequence.rows_sent() > 0);
  Settle(request);
}

void Scheduler::End(OpenRequest& request, Ending ending, const absl::Status& failure) {
  request.sequence.End(ending, failure);
  Settle(request);
}

// Frees what the request needs no longer, and forgets it if it has ended. Of a prompt's samples,
// only the last gets a checkpoint at its end, or one request would evict those of all
// conversations.
void Scheduler::Settle(OpenRequest& request) {
  const Sequence& sequence = request.sequence;
  if (request.phase() == Phase::kRunning && sequence.ended()) {
    builder_->ReleaseSlot(request, sequence.is_state_known() && !sequence.computed().empty() &&
                                       queue_.IsLastSample(request));
  }
  if (request.phase() == Phase::kDraining && (sequence.ended() || !sequence.awaits_outputs())) {
    builder_->ReleasePages(request);
  }
  if (!sequence.ended()) return;
  request.summary.generated_tokens = sequence.generated();
  if (on_end_) on_end_(request.summary);
  queue_.Remove(request.id);
}

Scheduler::Fault Scheduler::StartOver(const absl::Status& failure, bool from_outside) {
  const std::set<RequestId> in_flight = pipeline_.Requests();
  pipeline_.Clear();
  builder_ = std::make_unique<StepBuilder>(limits_, disk_);
  Fault fault = {.was_busy = !in_flight.empty()};
  for (auto& [id, request] : queue_.all()) {
    request.allocation = {};
    request.sequence.Rewind();
    if (!in_flight.contains(id)) continue;
    request.suspicion.NoteFault(request.sequence.next_output(), from_outside);
    if (in_flight.size() == 1 && request.suspicion.convicts()) fault.convicted = id;
  }
  if (fault.convicted) {
    End(*queue_.Find(*fault.convicted), Ending::kFailed,
        absl::InternalError(absl::StrCat(
            "this request was given up, since the workers failed again while it ran alone: ",
            failure.message())));
  }
  return fault;
}

void Scheduler::FailAll(const absl::Status& failure) {
  pipeline_.Clear();
  EndAll(failure);
}

void Scheduler::Flush(const absl::Status& failure) {
  is_flushing_ = true;
  EndAll(failure);
}

void Scheduler::EndAll(const absl::Status& failure) {
  while (!queue_.all().empty()) End(queue_.all().begin()->second, Ending::kFailed, failure);
}

SchedulerStatus Scheduler::status() const {
  SchedulerStatus status = totals_;
  for (const auto& [id, request] : queue_.all()) {
    ++(request.phase() == Phase::kWaiting ? status.queued : status.running);
    if (request.is_paused) ++status.paused;
  }
  status.kv_pages_used = limits_.kv_pages - builder_->available_pages();
  status.drafts = speculator_.use();
  if (disk_ == nullptr) return status;
  DiskUse& disk = status.disk.emplace(disk_->folder().use());
  disk.pending_nodes = builder_->unexported_nodes() + disk_->pending_writes();
  disk.restored_tokens = restored_tokens_;
  return status;
}

}  // namespace yoke

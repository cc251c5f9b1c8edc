#include "coordinator/scheduler/step_builder.h"

#include <algorithm>
#include <utility>

#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"
#include "coordinator/prefix_cache/free_list.h"

namespace yoke {
namespace {

int CheckpointsOf(const SchedulerLimits& limits) {
  return limits.has_state && limits.reuses_prefixes ? limits.checkpoints : 0;
}

}  // namespace

StepBuilder::StepBuilder(const SchedulerLimits& limits, DiskCache* disk)
    : limits_(limits),
      disk_(disk),
      free_slots_(FreeList(limits.slots)),
      cache_({limits.kv_pages, limits.ram_pages, limits.has_state, CheckpointsOf(limits)},
             next_step_, disk),
      snapshots_(limits.slots, next_step_, freed_slots_) {}

bool StepBuilder::CanAdmit(const Sequence& sequence) const {
  if (!has_free_slot()) return false;
  // A spare page for each running sequence keeps the newcomer from being preempted at once.
  const int64_t pages = DivideUp(sequence.known_rows(), kPageTokens) + std::ssize(running_);
  return pages <= available_pages() ||
         pages - cache_.Find(sequence.reusable()).shared_pages <= available_pages();
}

// With recurrent state, only a checkpoint can be shared. Without, a whole page is worth the wait,
// and so is a whole prompt.
bool StepBuilder::AwaitsSharedPrefix(const Sequence& sequence) const {
  const SaltedPrefix wanted = sequence.reusable();
  int promised_rows = 0;
  for (const OpenRequest* other : running_) {
    const SaltedPrefix coming = other->sequence.reusable();
    if (other->sequence.is_decoding() || coming.salt != wanted.salt) continue;
    const int common = CommonLength(wanted.tokens, coming.tokens);
    for (const PlannedCheckpoint& checkpoint : other->allocation.checkpoints) {
      if (checkpoint.position <= common)
        promised_rows = std::max(promised_rows, checkpoint.position);
    }
    const int rows = common == std::ssize(wanted.tokens) ? common : common - common % kPageTokens;
    if (!limits_.has_state && rows > other->sequence.rows_sent()) {
      promised_rows = std::max(promised_rows, rows);
    }
  }
  return promised_rows > 0 && promised_rows > cache_.Find(wanted).rows;
}

int StepBuilder::Admit(OpenRequest& request) {
  Sequence& sequence = request.sequence;
  PrefixCache::Match match = cache_.Find(sequence.reusable());
  const int slot = TakeFrom(free_slots_);
  freed_slots_.erase(slot);
  running_.insert(std::ranges::upper_bound(running_, request.id, {}, &OpenRequest::id), &request);
  Allocation& allocation = request.allocation = {.phase = Phase::kRunning, .slot = slot};
  cache_.Acquire(sequence.reusable(), slot, allocation.pages);
  *next_step_.add_admissions() = sequence.Admit(slot, match.rows);
  cache_.Extend(sequence.known_rows(), slot, allocation.pages);
  if (disk_ != nullptr) {
    auto restore = std::make_unique<Restore>(*disk_, sequence.reusable(), match.rows,
                                             allocation.pages.last_hash(), limits_.has_state);
    match.kv_rows = std::max(match.kv_rows, restore->kv_rows());
    if (!restore->is_done()) allocation.restore = std::move(restore);
  }
  if (CheckpointsOf(limits_) > 0) {
    allocation.checkpoints = PlanCheckpoints(sequence.request(), match);
  }
  return match.rows;
}

bool StepBuilder::is_restoring() const {
  return std::ranges::any_of(
      running_, [](const OpenRequest* request) { return request->allocation.restore != nullptr; });
}

int StepBuilder::AdvanceRestore(OpenRequest& request) {
  Allocation& allocation = request.allocation;
  if (allocation.restore == nullptr) return 0;
  allocation.restore->Advance(allocation.pages.pages(), allocation.slot, next_step_, transfers_);
  if (!allocation.restore->is_done()) return 0;
  const int rows = std::exchange(allocation.restore, nullptr)->rows();
  const int gained = rows - request.sequence.rows_sent();
  if (gained == 0) return 0;
  request.sequence.Reuse(rows);
  std::erase_if(allocation.checkpoints,
                [&](const PlannedCheckpoint& planned) { return planned.position <= rows; });
  cache_.Publish(request.sequence.computed(), allocation.pages);
  if (const std::optional<int> saved = cache_.SaveState(allocation.slot)) {
    cache_.AddCheckpoint(*saved, request.sequence.computed(), allocation.pages, false);
  }
  return gained;
}

void StepBuilder::ExportNodes(bool is_urgent) {
  if (WriteBehind* writes = cache_.write_behind())
    writes->Export(is_urgent, next_step_, transfers_);
}

int64_t StepBuilder::unexported_nodes() const {
  return cache_.write_behind() != nullptr ? cache_.write_behind()->pending() : 0;
}

const internal::Chunk& StepBuilder::AddRows(OpenRequest& request, int rows) {
  internal::Chunk chunk = request.sequence.NextChunk(request.allocation.slot, rows);
  std::vector<PlannedCheckpoint>& planned = request.allocation.checkpoints;
  while (!planned.empty() && planned.front().position <= request.sequence.rows_sent()) {
    const std::optional<int> slot =
        snapshots_.Capture(planned.front().position - chunk.position(), chunk);
    if (slot) captures_.push_back({&request, planned.front(), *slot});
    planned.erase(planned.begin());
  }
  return AddChunk(request, std::move(chunk));
}

const internal::Chunk& StepBuilder::AddVerifyBatch(OpenRequest& request, TokenSpan draft_tokens) {
  const bool follows = !request.sequence.unverified().empty();
  internal::Chunk batch = request.sequence.NextVerifyBatch(request.allocation.slot, draft_tokens);
  if (limits_.has_state) snapshots_.CaptureEachRow(batch, follows);
  return AddChunk(request, std::move(batch));
}

const internal::Chunk& StepBuilder::AddChunk(OpenRequest& request, internal::Chunk chunk) {
  cache_.Extend(request.sequence.rows_sent(), chunk.slot(), request.allocation.pages);
  return *next_step_.add_chunks() = std::move(chunk);
}

void StepBuilder::AddMtpDraft(OpenRequest& request, int depth) {
  next_step_.mutable_draft()->set_depth(depth);
  internal::DraftRequest::Sequence& start = *next_step_.mutable_draft()->add_sequences();
  start.set_slot(request.allocation.slot);
  start.set_position(request.sequence.rows_sent());
  start.set_token(request.sequence.tokens().back());
  cache_.Extend(start.position() + depth, start.slot(), request.allocation.pages);
}

void StepBuilder::RollBack(const OpenRequest& request) {
  if (!limits_.has_state) return;
  snapshots_.RollBack(request.allocation.slot, request.sequence.rows_sent() - 1);
}

internal::Step StepBuilder::TakeStep() {
  // One page a step, so that the copies cost little, and only while there is work for the experts.
  if (limits_.idle_pages > 0) cache_.Thin(limits_.idle_pages);
  cache_.ReportFreedPages();
  next_step_.mutable_freed_slots()->Add(freed_slots_.begin(), freed_slots_.end());
  freed_slots_.clear();
  internal::Step step = std::exchange(next_step_, {});

  for (OpenRequest* request : running_) {
    cache_.Publish(request->sequence.computed(), request->allocation.pages);
  }
  for (const auto& [request, checkpoint, slot] : std::exchange(captures_, {})) {
    if (const std::optional<int> saved = cache_.SaveState(slot)) {
      cache_.AddCheckpoint(*saved, request->sequence.computed().first(checkpoint.position),
                           request->allocation.pages, checkpoint.opens_turn);
    }
  }
  snapshots_.EndCaptures();
  return step;
}

void StepBuilder::ReleaseSlot(OpenRequest& request, bool saves_state) {
  Allocation& allocation = request.allocation;
  allocation.restore = nullptr;
  if (saves_state) allocation.saved_state = cache_.SaveState(allocation.slot);
  freed_slots_.insert(allocation.slot);
  free_slots_.push_back(allocation.slot);
  std::erase(running_, &request);
  allocation.phase = Phase::kDraining;
  ++draining_;
}

void StepBuilder::ReleasePages(OpenRequest& request) {
  Allocation& allocation = request.allocation;
  const TokenSpan computed = request.sequence.computed();
  cache_.Publish(computed, allocation.pages);
  if (allocation.saved_state && request.sequence.is_state_known() && !computed.empty()) {
    cache_.AddCheckpoint(*allocation.saved_state, computed, allocation.pages, false);
  } else if (allocation.saved_state) {
    cache_.DiscardState(*allocation.saved_state);
  }
  cache_.Release(allocation.pages);
  allocation = {};
  --draining_;
}

}  // namespace yoke

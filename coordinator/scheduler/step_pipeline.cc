#include "coordinator/scheduler/step_pipeline.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"

namespace yoke {
namespace {

// An allowance for a report's way to the coordinator and the next step's way back.
constexpr double kRoundTripSeconds = 300e-6;
// The part of a step's time that a mask may take while the ranks are idle, and while they are busy.
constexpr double kIdleShare = 0.1;
constexpr double kHiddenShare = 0.5;

}  // namespace

std::optional<StepKind> StepPipeline::last_kind() const {
  if (steps_.empty() || steps_.back().kind == StepKind::kVoid) return std::nullopt;
  return steps_.back().kind;
}

std::set<RequestId> StepPipeline::Requests() const {
  std::set<RequestId> ids;
  for (const SentStep& step : steps_) {
    for (const SentStep::Chunk& chunk : step.chunks) ids.insert(chunk.id);
  }
  return ids;
}

std::optional<int> StepPipeline::DepthForMasksOf(const OpenRequest& request) const {
  const Sequence& sequence = request.sequence;
  if (!sequence.is_constrained() || !sequence.is_decoding()) return std::nullopt;
  if (request.mask_seconds + kRoundTripSeconds <= kIdleShare * step_seconds_) return limits_.stages;
  if (request.mask_seconds <= kHiddenShare * step_seconds_) return limits_.stages + 1;
  return std::nullopt;
}

bool StepPipeline::HasRoom(const RequestList& running, bool in_lock_step) const {
  const int depth = std::max(limits_.steps_ahead, in_lock_step ? 1 : limits_.stages + 1);
  return size() < depth && std::ranges::all_of(
                               running,
                               [&](const OpenRequest* request) {
                                 return size() < DepthForMasksOf(*request).value_or(depth) &&
                                        !IsHeldFor(*request);
                               });
}

bool StepPipeline::HasRoomForPrefill() const {
  return std::ranges::count_if(steps_, &SentStep::prefill_rows) <
         limits_.prefill_steps_ahead + limits_.stages - 1;
}

bool StepPipeline::IsHeldFor(const OpenRequest& request) const {
  return request.sequence.lacks_mask() && DepthForMasksOf(request);
}

bool StepPipeline::HasSlowMasks(const OpenRequest& request) const {
  return request.sequence.is_constrained() && !DepthForMasksOf(request);
}

double StepPipeline::MaskPatienceSeconds() const {
  return (size() < limits_.stages ? kIdleShare : kHiddenShare) * step_seconds_;
}

absl::StatusOr<SentStep> StepPipeline::Pop(const internal::StepReport& report) {
  if (steps_.empty() || steps_.front().number != report.number()) {
    return absl::InternalError(
        absl::StrFormat("the ranks reported step %d out of turn", report.number()));
  }
  SentStep sent = std::move(steps_.front());
  steps_.pop_front();
  int expected = 0;
  for (const SentStep::Chunk& chunk : sent.chunks) expected += chunk.outputs;
  if (report.outputs_size() != expected) {
    return absl::InternalError(absl::StrFormat("the ranks reported %d tokens for step %d, not %d",
                                               report.outputs_size(), sent.number, expected));
  }
  if (!sent.chunks.empty() && sent.kind != StepKind::kMtpDraft) step_seconds_ = report.seconds();
  return sent;
}

void StepPipeline::VoidAll() {
  for (SentStep& step : steps_) step.kind = StepKind::kVoid;
}

}  // namespace yoke

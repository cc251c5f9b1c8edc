// The steps in flight, and how far the scheduler may run ahead of the ranks' reports.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/scheduler/prefill_planner.h"

namespace yoke {

enum class StepKind : uint8_t {
  kPlain,
  kMtpDraft,
  kVerify,
  kVoid,  // A verify batch after a rejected draft token. Nothing waits for it.
};

// What it takes to read a step's report.
struct SentStep {
  struct Chunk {
    RequestId id = 0;
    int outputs = 0;
    int draft_tokens = 0;  // That it verifies.
  };

  int64_t number = 0;
  StepKind kind = StepKind::kPlain;
  std::vector<Chunk> chunks;
  int prefill_rows = 0;
  std::shared_ptr<PathTrial> trial;  // May be null.
  int speculating = 0;               // The sequences that could have had drafts in it.
  bool overlaps = false;             // A verify batch that was sent behind another step.
  Transfers transfers;               // Whose buffers its copies use.
};

// Steps run ahead, so that the ranks never wait for the coordinator. A constrained sequence cannot,
// since each row needs the mask that follows from the token before, and so it misses every step
// that is sent meanwhile. The pipeline is therefore kept as shallow as its masks allow at little
// cost to the others: it joins every step if its mask is quick beside a step, and every second one
// if the mask takes up to half a step. For a slower mask, nothing is held back.
class StepPipeline {
 public:
  explicit StepPipeline(const SchedulerLimits& limits) : limits_(limits) {}

  int size() const { return static_cast<int>(steps_.size()); }
  // Of the newest step, unless there is none or it is void.
  std::optional<StepKind> last_kind() const;
  // Those with rows in flight, even if they have ended since.
  std::set<RequestId> Requests() const;

  // Whether another step may be sent now. `in_lock_step`: every stage waits for each step's tokens.
  bool HasRoom(const RequestList& running, bool in_lock_step) const;
  bool HasRoomForPrefill() const;

  // Whether the next step is held back for the request's mask, and the longest that it should be.
  bool IsHeldFor(const OpenRequest& request) const;
  double MaskPatienceSeconds() const;
  // Whether its masks are too slow for any step to be held back.
  bool HasSlowMasks(const OpenRequest& request) const;

  void Push(SentStep step) { steps_.push_back(std::move(step)); }
  // Takes out the oldest step. Fails if the report does not match it.
  absl::StatusOr<SentStep> Pop(const internal::StepReport& report);
  void VoidAll();
  void Clear() { steps_.clear(); }

 private:
  std::optional<int> DepthForMasksOf(const OpenRequest& request) const;

  const SchedulerLimits& limits_;
  std::deque<SentStep> steps_;
  double step_seconds_ = 0;  // Of the last step that ran the model.
};

}  // namespace yoke

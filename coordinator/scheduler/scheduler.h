// Turns requests into steps, and the steps' reports into tokens. Knows no thread, clock or RPC.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "coordinator/scheduler/page_cache.h"
#include "coordinator/scheduler/path_chooser.h"
#include "coordinator/scheduler/request.h"
#include "coordinator/scheduler/sequence.h"
#include "coordinator/scheduler/speculator.h"
#include "coordinator/scheduler/state_keeper.h"
#include "coordinator/scheduler/status.h"
#include "proto/plan.pb.h"
#include "proto/step.pb.h"

namespace yoke {

struct SchedulerLimits {
  // The plan's sizes, and the run-ahead that suits its devices.
  static SchedulerLimits For(const v1::Plan& plan);

  int vocabulary = 0;
  int context = 0;
  int slots = 0;
  int kv_pages = 0;  // Enough for one whole context.
  int parked_pages = 0;
  int idle_pages = 0;  // The most that stay in VRAM in the long run, or 0 for all.
  bool has_state = false;
  int parked_states = 0;
  int step_rows = 0;  // No fewer than `slots`.
  int prompt_rows_beside_decoding = 0;
  // The most steps that are sent but not reported, and the most of those with prompt rows.
  int steps_ahead = 1;
  int prompt_steps_ahead = 1;
  // Ranks that can each work on another step. They raise both of those limits.
  int stages = 1;
  int fewest_pipelined_rows = 1;  // No prompt is cut finer than this to occupy the stages.
  bool reuses_prefixes = true;
  DraftLimits drafts;
};

// Requests are admitted oldest first. Of a step's prompt rows, the oldest prompt is sure of half,
// and the rest go to those nearest their end. The ranks run steps in order, so a slot or a page may
// go to another sequence while steps that use it are still in flight. One thread makes all calls,
// and sinks, which run inside them, must not call back.
//
// Several stages are kept busy with a prompt's successive chunks, and with groups of sequences that
// decode in turn. Those steps withhold their tokens, so a group runs again when it is reported.
//
// A sequence that decodes alone may verify a draft. All that follows such a window depends on how
// much of it is right. So only further windows do, one for each stage, and a wrong guess voids
// them.
class Scheduler {
 public:
  using SummarySink = std::function<void(const RequestSummary&)>;

  // With `prompt_options`, those decide how prompts are cut. `on_end` may be null. `totals` are
  // those of an earlier scheduler, to carry on from.
  explicit Scheduler(const SchedulerLimits& limits,
                     std::vector<v1::PromptOption> prompt_options = {},
                     SummarySink on_end = nullptr, SchedulerStatus totals = {});

  // `request` must have passed ValidateRequest, and a lower id must mean an older request.
  void Add(RequestId id, TokenRequest request, TokenSink sink);

  // Does nothing if the request has ended.
  void Cancel(RequestId id);

  // The next step to send, if one should be sent now. After any other call, ask until there is
  // none.
  std::optional<internal::Step> NextStep();

  // Takes the report of the oldest step in flight. Fails if it does not match that step.
  absl::Status Report(const internal::StepReport& report);

  // Ends every request with `failure`, and forgets the steps in flight.
  void FailAll(const absl::Status& failure);

  // Those with rows in a step that has not been reported, even if they have ended since.
  std::set<RequestId> RequestsInFlight() const;

  SchedulerStatus status() const;

 private:
  struct Lease {
    Sequence* sequence = nullptr;
    int slot = 0;
    PageCache::Holding pages;
    std::vector<int> marks;         // The positions that are to get checkpoints, ascending.
    std::optional<int> checkpoint;  // Of the state that the slot was given up with.
    ContextDrafter drafter;
  };

  struct SentChunk {
    RequestId id = 0;
    int outputs = 0;
  };

  // The prompts that were under way when a path was chosen for them.
  struct Episode {
    PathChooser::Choice choice;
    bool is_beside_decoding = false;
    bool is_as_predicted = true;  // Nothing but the path has a part in its time.
    int reported_rows = 0;
    double seconds = 0;
  };

  struct SentStep {
    int64_t number = 0;
    int prompt_rows = 0;
    std::shared_ptr<Episode> episode;
    std::vector<SentChunk> chunks;
    bool decodes_alone = false;
    bool drafts = false;  // Then its outputs are the head's.
    int guesses = 0;      // That it verifies.
    bool overlaps = false;
    bool is_void = false;
  };

  // A step that is being put together.
  struct Sketch {
    internal::Step step;
    SentStep sent;
    int rows = 0;
  };

  bool DecodesAlone() const;
  bool RunsInLockStep() const { return limits_.stages == 1 || DecodesAlone(); }
  // Returns whether that rules out other rows now, even if it has added nothing.
  bool Speculate(Sketch& sketch);
  void AddDrafting(int tokens, Sketch& sketch);
  void AddWindow(std::span<const int32_t> guesses, Sketch& sketch);
  void Receive(const SentStep& sent, const internal::StepReport& report, RequestId id,
               std::span<const internal::OutputToken* const> outputs);
  int DecodeGroupRows() const;
  int PromptChunkRows(const Sequence& sequence) const;
  void AddDecodeRows(Sketch& sketch);
  void AddPromptRows(Sketch& sketch);
  int ChoosePath(const std::vector<RequestId>& prompts, int budget, Sketch& sketch);
  void TimeEpisode(const SentStep& step, double seconds);
  std::vector<RequestId> PromptsUnderWay() const;
  bool AwaitsSharedPrefix(RequestId id) const;
  bool CanAdmit(RequestId id) const;
  // The start of the sequence that an admission now would look for in the cache.
  PageCache::Tokens Resumable(const Sequence& sequence) const;
  std::vector<int> PlanMarks(const Sequence& sequence, int reused_rows) const;
  void AdmitQueued(Sketch& sketch);
  void Admit(RequestId id, Sketch& sketch);
  void AddRows(RequestId id, int rows, Sketch& sketch);
  void AddChunk(RequestId id, internal::Chunk chunk, Sketch& sketch);
  void PreemptYoungest();
  void ReleaseSlot(RequestId id, bool keeps_state);
  void Release(RequestId id);
  void ForgetIfEnded(RequestId id);

  const SchedulerLimits limits_;
  // Every open request, each of which is in one of the next three.
  std::map<RequestId, Sequence> sequences_;
  std::map<RequestId, Lease> running_;
  // These have given up their slots. Their pages wait to learn the last tokens.
  std::map<RequestId, Lease> finishing_;
  std::set<RequestId> queued_;
  std::vector<int> free_slots_;
  PageCache cache_;
  StateKeeper states_;
  std::deque<SentStep> in_flight_;
  PathChooser paths_;
  Speculator speculator_;
  std::shared_ptr<Episode> episode_;
  std::map<RequestId, RequestSummary> summaries_;  // Of the open requests.
  SummarySink on_end_;
  SchedulerStatus totals_;
};

}  // namespace yoke

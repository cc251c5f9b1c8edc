// Continuous batching: turns requests into steps, and the steps' reports into tokens. Knows no
// thread, clock or RPC.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "coordinator/scheduler/limits.h"
#include "coordinator/scheduler/prefill_planner.h"
#include "coordinator/scheduler/request_queue.h"
#include "coordinator/scheduler/step_builder.h"
#include "coordinator/scheduler/step_pipeline.h"
#include "coordinator/speculation/speculator.h"

namespace yoke {

// A step has a decode token for each sequence that is ready, and then prefill chunks. Pipeline
// stages are kept busy with a prompt's successive chunks, and with micro-batches of sequences that
// decode in turn. Those steps withhold their tokens, so a micro-batch runs again once it is
// reported.
//
// While a few sequences only decode, a step may verify their drafts. All that follows depends on
// how much of those is accepted, so only further verify batches do, one for each stage, and a
// rejection voids them.
//
// One thread makes all calls, and sinks, which run inside them, must not call back.
class Scheduler {
 public:
  using SummarySink = std::function<void(const RequestSummary&)>;

  struct Fault {
    bool was_busy = false;
    std::optional<RequestId> convicted;  // Failed, as the cause. See Suspicion.
  };

  // With `prompt_options`, those decide how prompts are cut. `on_end` may be null. So may `disk`,
  // which must otherwise outlive this; whenever it wakes, ask for steps.
  explicit Scheduler(const SchedulerLimits& limits,
                     std::vector<v1::PromptOption> prompt_options = {},
                     SummarySink on_end = nullptr, DiskCache* disk = nullptr);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  // `request` must have passed ValidateRequest, and a lower id must mean an older request.
  void Add(RequestId id, TokenRequest request, TokenSink sink);
  // These two do nothing if the request has ended. A paused one still gets its tokens in flight.
  void Cancel(RequestId id);
  void SetPaused(RequestId id, bool paused);

  // The next step to send, if one should be sent now. After any other call, ask until there is
  // none.
  std::optional<internal::Step> NextStep();
  // Takes the report of the oldest step in flight. Fails if it does not match that step.
  absl::Status Report(const internal::StepReport& report);

  // New work for ComputeMask, whose results SetMask takes. Ask after Report and after NextStep.
  std::vector<MaskJob> TakeMaskJobs();
  void SetMask(TokenMask mask);
  // If the next step is held back for a mask, how long to wait before StopWaitingForMasks.
  std::optional<double> MaskPatienceSeconds() const;
  void StopWaitingForMasks();

  // Forgets all that the ranks held, after their `failure`. Later steps are for new ranks, on which
  // the requests resume from their tokens so far.
  Fault StartOver(const absl::Status& failure, bool from_outside);
  // Ends every request with `failure`, and forgets the steps in flight.
  void FailAll(const absl::Status& failure);
  // Ends every request with `failure`. The steps from now on write the prefix cache to disk as fast
  // as they can, until the status has no pending nodes.
  void Flush(const absl::Status& failure);

  SchedulerStatus status() const;

 private:
  void Preempt(const OpenRequest* suspect);
  bool LacksPagesToDecode() const;
  OpenRequest* UnfairHolder();
  OpenRequest* NextInLine();
  RequestList SteadyDecoders();
  void AdmitWaiting();
  void AddTransfers();

  void AddDecodeTokens(SentStep& sent);
  void AddPrefillChunks(SentStep& sent);
  internal::Step Send(SentStep sent);

  void ReceiveMtpDrafts(const SentStep& sent, const internal::StepReport& report);
  void ReceiveChunks(const SentStep& sent, const internal::StepReport& report);
  // Returns the number of tokens that the request has gained.
  int Receive(OpenRequest& request, Outputs outputs);
  void Suspend(OpenRequest& request);
  void End(OpenRequest& request, Ending ending, const absl::Status& failure = absl::OkStatus());
  void EndAll(const absl::Status& failure);
  void Settle(OpenRequest& request);

  const SchedulerLimits limits_;
  const SummarySink on_end_;
  DiskCache* const disk_;
  RequestQueue queue_;
  std::unique_ptr<StepBuilder> builder_;  // Of the present ranks.
  StepPipeline pipeline_;
  PrefillPlanner prefill_;
  Speculator speculator_;
  SchedulerStatus totals_;
  int64_t restored_tokens_ = 0;
  bool is_flushing_ = false;
};

}  // namespace yoke

// The open requests and their tokens so far, which is all that it takes to resume them.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "coordinator/engine/suspicion.h"
#include "coordinator/scheduler/scheduler.h"

namespace yoke {

// Stands before a scheduler, which it replaces when the ranks have lost their state. It holds a
// request back while that is paused, or while a suspect runs alone. One thread makes all calls, and
// sinks, which run inside them, must not call back.
class Ledger {
 public:
  // What one set of ranks did before it failed.
  struct Record {
    bool gave_output = false;
    bool ended_a_request = false;
    bool was_busy = false;  // At the fault.
    std::optional<RequestId> convicted;
  };

  // The arguments and the next five methods are as Scheduler's.
  Ledger(const SchedulerLimits& limits, std::vector<v1::PromptOption> prompt_options,
         Scheduler::SummarySink on_end);
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;

  void Add(RequestId id, TokenRequest request, TokenSink sink);
  void Cancel(RequestId id);
  std::optional<internal::Step> NextStep();
  absl::Status Report(const internal::StepReport& report) { return scheduler_->Report(report); }
  void FailAll(const absl::Status& failure);

  void SetPaused(RequestId id, bool paused);

  // Forgets all that the ranks held, after their `fault`. Later steps are for new ranks.
  Record StartOver(const absl::Status& fault, bool from_outside);

  // Requests that are held back count as queued.
  SchedulerStatus status() const;
  int paused_requests() const { return static_cast<int>(paused_.size()); }

 private:
  // A request has a new id in the scheduler each time, since steps in flight may name the old one.
  using Ticket = RequestId;

  struct Entry {
    TokenRequest request;
    TokenSink sink;
    std::optional<Ticket> ticket;
    int64_t scores_given = 0;
    int64_t scores_to_drop = 0;        // A prompt is scored from its start again.
    std::optional<int> cached_tokens;  // As first reported.
    Suspicion suspicion;

    int64_t outputs() const { return scores_given + std::ssize(request.reply_so_far); }
  };

  void NewScheduler(SchedulerStatus totals);
  void Schedule();
  void HandOver(RequestId id, Entry& entry);
  void TakeBack(Entry& entry);
  void Deliver(Ticket ticket, TokenUpdate update);
  void Close(RequestSummary summary);
  void End(RequestId id, Ending ending, const absl::Status& failure);

  const SchedulerLimits limits_;
  const std::vector<v1::PromptOption> prompt_options_;
  const Scheduler::SummarySink on_end_;
  std::optional<Scheduler> scheduler_;
  std::map<RequestId, Entry> entries_;
  std::map<Ticket, RequestId> tickets_;
  std::set<RequestId> paused_;
  Ticket next_ticket_ = 0;
  bool is_settled_ = true;  // Whether Schedule would do nothing.
  Record record_;
};

}  // namespace yoke

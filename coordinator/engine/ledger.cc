#include "coordinator/engine/ledger.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status.h"

namespace yoke {

Ledger::Ledger(const SchedulerLimits& limits, std::vector<v1::PromptOption> prompt_options,
               Scheduler::SummarySink on_end)
    : limits_(limits), prompt_options_(std::move(prompt_options)), on_end_(std::move(on_end)) {
  NewScheduler({});
}

void Ledger::NewScheduler(SchedulerStatus totals) {
  scheduler_.emplace(
      limits_, prompt_options_, [this](const RequestSummary& summary) { Close(summary); },
      std::move(totals));
}

void Ledger::Add(RequestId id, TokenRequest request, TokenSink sink) {
  entries_.emplace(id, Entry{.request = std::move(request), .sink = std::move(sink)});
  is_settled_ = false;
}

void Ledger::Cancel(RequestId id) {
  if (!entries_.contains(id)) return;
  record_.ended_a_request |= record_.gave_output;  // A stop string or a call ends a reply this way.
  End(id, Ending::kCancelled, absl::OkStatus());
}

void Ledger::FailAll(const absl::Status& failure) {
  scheduler_->FailAll(failure);
  while (!entries_.empty()) End(entries_.begin()->first, Ending::kFailed, failure);
}

void Ledger::SetPaused(RequestId id, bool paused) {
  if (!entries_.contains(id)) return;
  if (paused) {
    paused_.insert(id);
  } else {
    paused_.erase(id);
  }
  is_settled_ = false;
}

std::optional<internal::Step> Ledger::NextStep() {
  if (!std::exchange(is_settled_, true)) Schedule();
  return scheduler_->NextStep();
}

void Ledger::Schedule() {
  const auto suspect = std::ranges::find_if(entries_, [this](const auto& item) {
    return item.second.suspicion.must_run_alone() && !paused_.contains(item.first);
  });
  const Entry* const alone = suspect == entries_.end() ? nullptr : &suspect->second;
  for (auto next = entries_.begin(); next != entries_.end();) {
    auto& [id, entry] = *next++;  // A request with nothing to do ends as it is handed over.
    if (paused_.contains(id) || (alone != nullptr && alone != &entry)) {
      TakeBack(entry);
    } else if (!entry.ticket) {
      const bool must_wait = alone != nullptr && !scheduler_->RequestsInFlight().empty();
      is_settled_ &= !must_wait;
      if (!must_wait) HandOver(id, entry);
    }
  }
}

void Ledger::HandOver(RequestId id, Entry& entry) {
  const Ticket ticket = next_ticket_++;
  tickets_[ticket] = id;
  entry.ticket = ticket;
  entry.scores_to_drop = entry.scores_given;
  scheduler_->Add(ticket, entry.request,
                  [this, ticket](TokenUpdate update) { Deliver(ticket, std::move(update)); });
}

void Ledger::TakeBack(Entry& entry) {
  const std::optional<Ticket> ticket = std::exchange(entry.ticket, std::nullopt);
  if (!ticket) return;
  tickets_.erase(*ticket);
  scheduler_->Cancel(*ticket);
}

void Ledger::Deliver(Ticket ticket, TokenUpdate update) {
  const auto id = tickets_.find(ticket);
  if (id == tickets_.end()) return;
  Entry& entry = entries_.at(id->second);

  std::vector<ScoredToken>& scores = update.prompt_scores;
  const int64_t repeated = std::min(entry.scores_to_drop, std::ssize(scores));
  scores.erase(scores.begin(), scores.begin() + repeated);
  entry.scores_to_drop -= repeated;
  if (scores.empty() && update.tokens.empty() && !update.ending) return;

  entry.scores_given += std::ssize(scores);
  for (const ScoredToken& drawn : update.tokens) entry.request.reply_so_far.push_back(drawn.token);
  entry.cached_tokens = update.cached_tokens = entry.cached_tokens.value_or(update.cached_tokens);
  if (entry.suspicion.must_run_alone()) is_settled_ = false;
  entry.suspicion.NoteOutputs(entry.outputs());
  if (!scores.empty() || !update.tokens.empty()) {
    record_.gave_output = true;
    record_.ended_a_request |= update.ending.has_value();
  }
  entry.sink(std::move(update));
}

// The scheduler calls this right after it has delivered an ending.
void Ledger::Close(RequestSummary summary) {
  const auto ticket = tickets_.extract(summary.id);
  if (ticket.empty()) return;
  summary.id = ticket.mapped();
  entries_.erase(summary.id);
  paused_.erase(summary.id);
  if (on_end_) on_end_(summary);
}

void Ledger::End(RequestId id, Ending ending, const absl::Status& failure) {
  is_settled_ = false;
  if (const std::optional<Ticket> ticket = entries_.at(id).ticket) {
    YOKE_CHECK(ending == Ending::kCancelled);
    return scheduler_->Cancel(*ticket);
  }
  const Entry entry = std::move(entries_.extract(id).mapped());
  paused_.erase(id);
  entry.sink(
      {.ending = ending, .failure = failure, .cached_tokens = entry.cached_tokens.value_or(0)});
  if (on_end_) {
    on_end_({.id = id, .generated_tokens = static_cast<int>(entry.request.reply_so_far.size())});
  }
}

Ledger::Record Ledger::StartOver(const absl::Status& fault, bool from_outside) {
  Record record = std::exchange(record_, {});
  const std::set<Ticket> in_flight = scheduler_->RequestsInFlight();
  record.was_busy = !in_flight.empty();
  for (auto& [id, entry] : entries_) {
    const std::optional<Ticket> ticket = std::exchange(entry.ticket, std::nullopt);
    if (!ticket || !in_flight.contains(*ticket)) continue;
    entry.suspicion.NoteFault(entry.outputs(), from_outside);
    if (in_flight.size() == 1 && entry.suspicion.convicts()) record.convicted = id;
  }
  tickets_.clear();
  NewScheduler(scheduler_->status());
  is_settled_ = false;
  if (record.convicted) {
    End(*record.convicted, Ending::kFailed,
        absl::InternalError(absl::StrCat(
            "this request was given up, since the workers failed again while it ran alone: ",
            fault.message())));
  }
  return record;
}

SchedulerStatus Ledger::status() const {
  SchedulerStatus status = scheduler_->status();
  status.queued += static_cast<int>(entries_.size() - tickets_.size());
  return status;
}

}  // namespace yoke

#include "coordinator/supervisor/report_merger.h"

#include <algorithm>

#include "common/model/flow.h"
#include "coordinator/scheduler/expert_traffic.h"

namespace yoke {

void ReportMerger::Add(int rank, internal::StepReport report) {
  const std::lock_guard lock(mutex_);
  if (waiting_.empty()) {  // A plan that gets no steps may have no flow.
    sampler_ = FlowOf(plan_).sampler();
    reporters_ = ReportingRanks(plan_);
    waiting_.resize(plan_.ranks_size());
  }
  waiting_[rank].push_back(std::move(report));
  // A rank that is late with its transfers holds up the steps after that one too.
  while (HasWholeReport()) {
    internal::StepReport merged = std::move(waiting_[sampler_].front());
    for (int other = 0; other < plan_.ranks_size(); ++other) {
      if (!merged.has_transfers() && std::ranges::count(reporters_, other) == 0) continue;
      const internal::StepReport& part = waiting_[other].front();
      if (other != sampler_) AddTraffic(part.traffic(), *merged.mutable_traffic());
      waiting_[other].pop_front();
    }
    sink_(std::move(merged));
  }
}

bool ReportMerger::HasWholeReport() const {
  if (std::ranges::any_of(reporters_, [&](int rank) { return waiting_[rank].empty(); }))
    return false;
  return !waiting_[sampler_].front().has_transfers() ||
         std::ranges::none_of(waiting_, [](const auto& reports) { return reports.empty(); });
}

}  // namespace yoke

#include "coordinator/supervisor/report_merger.h"

#include <algorithm>

#include "common/model/flow.h"
#include "coordinator/scheduler/expert_traffic.h"

namespace yoke {

void ReportMerger::Add(int rank, internal::StepReport report) {
  const std::lock_guard lock(mutex_);
  if (waiting_.empty()) {  // A plan that only measures has no flow, and no reports.
    sampler_ = FlowOf(plan_).sampler();
    for (const int reporter : ReportingRanks(plan_)) waiting_.try_emplace(reporter);
  }
  waiting_[rank].push_back(std::move(report));
  if (std::ranges::any_of(waiting_, [](const auto& entry) { return entry.second.empty(); })) return;
  internal::StepReport merged = std::move(waiting_[sampler_].front());
  for (auto& [reporter, reports] : waiting_) {
    if (reporter != sampler_) AddTraffic(reports.front().traffic(), *merged.mutable_traffic());
    reports.pop_front();
  }
  sink_(std::move(merged));
}

}  // namespace yoke

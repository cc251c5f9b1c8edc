// Joins the reports that several ranks send for one step.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "proto/step.pb.h"

namespace yoke {

// Any thread may call it.
class ReportMerger {
 public:
  using Sink = std::function<void(internal::StepReport)>;

  // `sink` gets each step's report once all of the plan's ReportingRanks have sent theirs.
  ReportMerger(const v1::Plan& plan, Sink sink) : plan_(plan), sink_(std::move(sink)) {}

  void Add(int rank, internal::StepReport report);

 private:
  const v1::Plan& plan_;
  const Sink sink_;
  std::mutex mutex_;
  int sampler_ = 0;
  std::map<int, std::deque<internal::StepReport>> waiting_;  // By rank. Set up by the first report.
};

}  // namespace yoke

// Joins the reports that several ranks send for one step.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "proto/step.pb.h"

namespace yoke {

// Any thread may call it.
class ReportMerger {
 public:
  using Sink = std::function<void(internal::StepReport)>;

  // `sink` gets each step's report once all of the plan's ReportingRanks have sent theirs, or all
  // ranks if the step has transfers.
  ReportMerger(const v1::Plan& plan, Sink sink) : plan_(plan), sink_(std::move(sink)) {}

  void Add(int rank, internal::StepReport report);

 private:
  bool HasWholeReport() const;

  const v1::Plan& plan_;
  const Sink sink_;
  std::mutex mutex_;
  // The first report sets these up.
  int sampler_ = 0;
  std::vector<int> reporters_;
  std::vector<std::deque<internal::StepReport>> waiting_;  // By rank.
};

}  // namespace yoke

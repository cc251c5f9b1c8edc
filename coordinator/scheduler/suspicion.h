// How likely it is that a request is what makes the ranks fail.
#pragma once

#include <cstdint>

namespace yoke {

// A step has rows of many requests, so a fault proves nothing against any of them. After one that
// the work may have caused, each of them runs alone until it is past the place, and a second fault
// then convicts it. A worker that was killed or frozen counts half, and only against a request that
// has got no further since the fault before.
class Suspicion {
 public:
  // `outputs` grows by one with each token or score that the request is given.
  void NoteFault(int64_t outputs, bool from_outside) {
    if (from_outside && outputs > outputs_at_fault_) weight_ = 0;
    weight_ += from_outside ? kFault / 2 : kFault;
    outputs_at_fault_ = outputs;
  }

  void NoteOutputs(int64_t outputs) {
    if (outputs >= outputs_at_fault_ + kOutputsToClear) weight_ = 0;
  }

  bool must_run_alone() const { return weight_ >= kFault; }
  // Holds only for a request that ran alone.
  bool convicts() const { return weight_ >= 2 * kFault; }

 private:
  static constexpr int kFault = 2;
  // More than the steps that can be in flight, whose outputs a fault may have swallowed.
  static constexpr int kOutputsToClear = 24;

  int weight_ = 0;
  int64_t outputs_at_fault_ = 0;
};

}  // namespace yoke

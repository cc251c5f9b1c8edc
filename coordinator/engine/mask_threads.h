// The threads that compute constrained replies' token masks.
#pragma once

#include <functional>
#include <memory>

#include "coordinator/scheduler/token_mask.h"

namespace yoke {

// No job waits for another: one that finds no idle thread gets a new one. Nothing waits for a job
// either, not even the destructor, so `on_mask` may be called after that and must own what it uses.
class MaskThreads {
 public:
  explicit MaskThreads(std::function<void(TokenMask)> on_mask);
  MaskThreads(const MaskThreads&) = delete;
  MaskThreads& operator=(const MaskThreads&) = delete;
  ~MaskThreads();

  // One thread makes all calls. `on_mask` gets the result, or the failure to start a thread.
  void Start(MaskJob job);

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

}  // namespace yoke

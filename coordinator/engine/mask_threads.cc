#include "coordinator/engine/mask_threads.h"

#include <atomic>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/blocking_queue.h"

namespace yoke {

struct MaskThreads::Shared {
  void Work() {
    while (std::optional<MaskJob> job = jobs.Pop()) {
      TokenMask mask = ComputeMask(*job);
      job.reset();
      ++idle_threads;  // Before the result can lead to the next job.
      on_mask(std::move(mask));
    }
  }

  std::function<void(TokenMask)> on_mask;
  BlockingQueue<MaskJob> jobs;
  std::atomic<int> idle_threads = 0;  // Less one for each job in the queue.
};

MaskThreads::MaskThreads(std::function<void(TokenMask)> on_mask)
    : shared_(std::make_shared<Shared>()) {
  shared_->on_mask = std::move(on_mask);
}

MaskThreads::~MaskThreads() { shared_->jobs.Close(); }

void MaskThreads::Start(MaskJob job) {
  if (shared_->idle_threads > 0) {
    --shared_->idle_threads;
  } else {
    try {
      std::thread(&Shared::Work, shared_).detach();
    } catch (const std::system_error& error) {
      return shared_->on_mask(
          {job.id, absl::ResourceExhaustedError(absl::StrCat(
                       "cannot start a thread for the reply's grammar: ", error.what()))});
    }
  }
  shared_->jobs.Push(std::move(job));
}

}  // namespace yoke

#include "coordinator/engine/mask_threads.h"

#include <pthread.h>

#include <atomic>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/blocking_queue.h"

namespace yoke {
namespace {

// There can be a thread for each slot, and a limit on data or address space counts whole stacks,
// which std::thread makes 8 MiB. The matcher does not recurse.
std::error_code StartSmallThread(std::function<void()> work) {
  using Work = std::function<void()>;
  constexpr size_t kStackBytes = 512 << 10;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  const auto run = [](void* argument) -> void* {
    (*std::unique_ptr<Work>(static_cast<Work*>(argument)))();
    return nullptr;
  };
  Work* const argument = new Work(std::move(work));
  pthread_t thread = {};
  const int error = pthread_create(&thread, &attributes, run, argument);
  pthread_attr_destroy(&attributes);
  if (error != 0) delete argument;
  return {error, std::generic_category()};
}

}  // namespace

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
  } else if (const std::error_code error =
                 StartSmallThread([shared = shared_] { shared->Work(); })) {
    return shared_->on_mask(
        {job.id, absl::ResourceExhaustedError(absl::StrCat(
                     "cannot start a thread for the reply's grammar: ", error.message()))});
  }
  shared_->jobs.Push(std::move(job));
}

}  // namespace yoke

#include "kernels/cpu/thread_pool.h"

#include <emmintrin.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <system_error>

#include "absl/strings/str_format.h"

namespace yoke::cpu {
namespace {

absl::Status Pin(pthread_t thread, int cpu) {
  if (cpu < 0) return absl::OkStatus();
  std::vector<cpu_set_t> mask(cpu / CPU_SETSIZE + 1);
  const size_t bytes = mask.size() * sizeof(cpu_set_t);
  CPU_SET_S(cpu, bytes, mask.data());
  const int error = pthread_setaffinity_np(thread, bytes, mask.data());
  if (error == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat("cannot pin a thread to CPU %d: %s", cpu,
                                                       std::generic_category().message(error)));
}

bool HasTask(uint64_t share) { return static_cast<uint32_t>(share) < share >> 32; }

}  // namespace

void Signal::Raise() {
  ++count_;
  if (sleepers_.load() > 0) syscall(SYS_futex, &count_, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void Signal::WaitPast(uint32_t count, std::chrono::microseconds spin) {
  if (count_.load() != count) return;
  const auto deadline = std::chrono::steady_clock::now() + spin;
  do {
    for (int poll = 0; poll < 64; ++poll) {
      if (count_.load() != count) return;
      _mm_pause();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  ++sleepers_;
  while (count_.load() == count) syscall(SYS_futex, &count_, FUTEX_WAIT_PRIVATE, count, nullptr);
  --sleepers_;
}

absl::StatusOr<std::unique_ptr<ThreadPool>> ThreadPool::Create(const std::vector<int>& cpus,
                                                               std::chrono::microseconds spin) {
  if (cpus.empty()) return absl::InvalidArgumentError("the CPU back end needs at least one CPU");
  std::unique_ptr<ThreadPool> pool(new ThreadPool(cpus.size(), spin));
  for (int thread = 1; thread < pool->threads(); ++thread) {
    try {
      pool->helpers_.emplace_back(&ThreadPool::Serve, pool.get(), thread);
    } catch (const std::system_error& error) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "cannot start thread %d of %d: %s", thread + 1, pool->threads(), error.what()));
    }
    RETURN_IF_ERROR(Pin(pool->helpers_.back().native_handle(), cpus[thread]));
  }
  // Last, since new threads inherit the caller's CPUs.
  RETURN_IF_ERROR(Pin(pthread_self(), cpus[0]));
  return pool;
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  started_.Raise();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::RunJob(int tasks, Job job) {
  if (tasks <= 1 || helpers_.empty()) {
    for (int task = 0; task < tasks; ++task) job.call(job.work, task, 0);
    return;
  }
  const uint32_t jobs_finished = finished_.count();
  job_ = job;
  unfinished_.store(tasks, std::memory_order_relaxed);
  uint64_t first = 0;
  for (size_t thread = 0; thread < shares_.size(); ++thread) {
    const uint64_t end = ((thread + 1) * tasks + shares_.size() - 1) / shares_.size();
    shares_[thread].tasks.store(end << 32 | first, std::memory_order_release);
    first = end;
  }
  started_.Raise();
  if (errand_) std::exchange(errand_, nullptr)();
  RunTasks(0);
  finished_.WaitPast(jobs_finished, spin_);
}

// A thread that comes late may find the tasks of a later job here. That is harmless, because it
// reads the job only after claiming a task, and the job cannot end before it has reported.
void ThreadPool::RunTasks(int thread) {
  int done = 0;
  for (int step = 0; step < threads(); ++step) {
    std::atomic<uint64_t>& share = shares_[(thread + step) % threads()].tasks;
    while (HasTask(share.load(std::memory_order_relaxed))) {
      const uint64_t claim = share.fetch_add(1, std::memory_order_acquire);
      if (!HasTask(claim)) break;
      job_.call(job_.work, static_cast<int>(static_cast<uint32_t>(claim)), thread);
      ++done;
    }
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) finished_.Raise();
}

void ThreadPool::Serve(int thread) {
  while (true) {
    const uint32_t jobs_started = started_.count();
    if (stopping_) return;
    RunTasks(thread);
    started_.WaitPast(jobs_started, spin_);
  }
}

}  // namespace yoke::cpu

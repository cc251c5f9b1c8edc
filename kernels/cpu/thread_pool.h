// The threads of the CPU back end.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "common/base/status.h"

namespace yoke::cpu {

// Two cache lines, because processors fetch them in pairs.
inline constexpr int kApartBytes = 128;

// A counter whose next step other threads can wait for.
class alignas(kApartBytes) Signal {
 public:
  uint32_t count() const { return count_.load(); }
  void Raise();
  void WaitPast(uint32_t count, std::chrono::microseconds spin);

 private:
  std::atomic<uint32_t> count_{0};
  std::atomic<int> sleepers_{0};
};

// A work-stealing pool. Each thread starts on its own consecutive share of a job's tasks, which
// keeps its reads sequential, and then steals from the others. A job ends when its tasks are done,
// so a thread that is asleep or descheduled delays nobody. Idle threads spin briefly, then sleep.
class ThreadPool {
 public:
  // Longer than the serial work between two ops, and far shorter than a time slice.
  static constexpr std::chrono::microseconds kUsualSpin{200};

  // Makes the caller thread 0. Pins thread i to cpus[i], unless that is -1.
  static absl::StatusOr<std::unique_ptr<ThreadPool>> Create(
      const std::vector<int>& cpus, std::chrono::microseconds spin = kUsualSpin);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls work(task, thread) once for each task below `tasks`, and returns when all have finished.
  // One thread at a time calls it, as thread 0, and not from within `work`.
  template <class Work>
  void Run(int tasks, const Work& work) {
    RunJob(tasks, {&work, [](const void* erased, int task, int thread) {
                     (*static_cast<const Work*>(erased))(task, thread);
                   }});
  }

  // In the next job that other threads help with, thread 0 calls `errand` once they have started,
  // and only then joins them. It must not call Run. Null cancels it.
  void SetErrand(std::function<void()> errand) { errand_ = std::move(errand); }

 private:
  struct Job {
    const void* work;
    void (*call)(const void* work, int task, int thread);
  };

  // The next task in the low half, and the end in the high half.
  struct alignas(kApartBytes) Share {
    std::atomic<uint64_t> tasks{0};
  };

  ThreadPool(size_t threads, std::chrono::microseconds spin) : spin_(spin), shares_(threads) {}

  void RunJob(int tasks, Job job);
  void RunTasks(int thread);
  void Serve(int thread);

  Signal started_;
  Signal finished_;
  alignas(kApartBytes) std::atomic<int> unfinished_{0};
  alignas(kApartBytes) Job job_{};  // Read only by a thread that holds an unfinished task.
  std::atomic<bool> stopping_{false};
  const std::chrono::microseconds spin_;
  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  alignas(kApartBytes) std::function<void()> errand_;
};

}  // namespace yoke::cpu

// A deadline for reads and writes that have none of their own, as in gRPC's synchronous API.
#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

namespace yoke {

// Any thread may call it.
class StallWatch {
 public:
  explicit StallWatch(std::chrono::milliseconds limit);

  // Returns transfer(). If that outlasts the limit, another thread calls `cancel`, which must end
  // it.
  bool Run(const std::function<bool()>& transfer, std::function<void()> cancel);

 private:
  using Clock = std::chrono::steady_clock;

  struct Transfer {
    Clock::time_point deadline;
    std::function<void()> cancel;
  };

  void Watch(const std::stop_token& stop);

  const std::chrono::milliseconds limit_;
  std::mutex mutex_;
  std::list<Transfer> transfers_;  // Guarded by `mutex_`.
  std::jthread watcher_;
};

}  // namespace yoke

#include "coordinator/api/write_watch.h"

#include <condition_variable>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace yoke {

WriteWatch::WriteWatch(std::chrono::milliseconds limit)
    : limit_(limit), watcher_([this](const std::stop_token& stop) { Watch(stop); }) {}

bool WriteWatch::Run(const std::function<bool()>& write, std::function<void()> cancel) {
  std::unique_lock lock(mutex_);
  const auto entry = writes_.insert(writes_.end(), {Clock::now() + limit_, std::move(cancel)});
  lock.unlock();
  const absl::Cleanup forget = [&] {
    lock.lock();
    writes_.erase(entry);
  };
  return write();
}

void WriteWatch::Watch(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kInterval(500);
  std::condition_variable_any never;
  std::unique_lock lock(mutex_);
  while (!never.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); })) {
    for (const Write& write : writes_) {
      if (write.deadline < Clock::now()) write.cancel();
    }
  }
}

}  // namespace yoke

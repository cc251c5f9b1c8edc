#include "coordinator/api/stall_watch.h"

#include <condition_variable>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace yoke {

StallWatch::StallWatch(std::chrono::milliseconds limit)
    : limit_(limit), watcher_([this](const std::stop_token& stop) { Watch(stop); }) {}

bool StallWatch::Run(const std::function<bool()>& transfer, std::function<void()> cancel) {
  std::unique_lock lock(mutex_);
  const auto entry =
      transfers_.insert(transfers_.end(), {Clock::now() + limit_, std::move(cancel)});
  lock.unlock();
  const absl::Cleanup forget = [&] {
    lock.lock();
    transfers_.erase(entry);
  };
  return transfer();
}

void StallWatch::Watch(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kInterval(500);
  std::condition_variable_any never;
  std::unique_lock lock(mutex_);
  while (!never.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); })) {
    for (const Transfer& transfer : transfers_) {
      if (transfer.deadline < Clock::now()) transfer.cancel();
    }
  }
}

}  // namespace yoke

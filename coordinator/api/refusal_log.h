// The log's one line for each request that is refused or fails.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"

namespace yoke {

// What went wrong, for the log. The error's own message may quote the request, as a template's
// exception or a tool's name does, so this is put together from the server's own words.
std::string LoggableCause(const absl::Status& error);

// Any thread may call it.
class RefusalLog {
 public:
  using Clock = std::chrono::steady_clock;

  // Beyond this, refusals are only counted, so that a flood cannot fill the disk.
  static constexpr int kMostLinesPerMinute = 600;

  explicit RefusalLog(std::function<void(std::string_view)> log) : log_(std::move(log)) {}
  ~RefusalLog();

  // No argument may hold text from the request.
  void Note(std::string_view route, std::string_view status, std::string_view cause,
            Clock::time_point now = Clock::now());

 private:
  void LogSkipped(int64_t count) const;

  const std::function<void(std::string_view)> log_;
  std::mutex mutex_;  // Guards the rest.
  Clock::time_point minute_end_;
  int64_t in_minute_ = 0;
};

}  // namespace yoke

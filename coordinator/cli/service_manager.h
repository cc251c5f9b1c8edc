// What `yoke serve` tells systemd. Without a NOTIFY_SOCKET, all of this does nothing.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "proto/inference.pb.h"

namespace yoke {

// The path of the service's credential of that name, if it has one.
std::optional<std::string> FindCredential(const std::string& name);

// For one thread.
class ServiceManager {
 public:
  // Each sign of progress puts the start's deadline off.
  void NoteLoading(const v1::Progress& progress);
  void NoteReady(const std::string& status);
  void NoteStopping(std::chrono::milliseconds drain_time);
  void SetStatus(const std::string& status);
  // Feeds the watchdog if EngineStatus::pulses has risen.
  void NotePulses(int64_t pulses);
  // No worker gives pulses at these times. A swap feeds the watchdog for as long after each sign of
  // progress as a start may take.
  void NoteUnloaded();
  void NoteSwapping(const v1::Progress& progress);

 private:
  using Clock = std::chrono::steady_clock;

  // Shows the progress, and returns whether it is news.
  bool ShowIfMoved(const v1::Progress& progress);
  void FeedWatchdog();

  std::string status_;
  v1::Progress progress_;
  Clock::time_point next_progress_;
  Clock::time_point next_feeding_;
  std::optional<Clock::time_point> swap_deadline_;
  int64_t pulses_ = 0;
};

}  // namespace yoke

// What `yoke serve` tells systemd. Without a NOTIFY_SOCKET, all of this does nothing.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "proto/inference.pb.h"

namespace yoke {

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

 private:
  std::string status_;
  v1::Progress progress_;
  std::chrono::steady_clock::time_point next_progress_;
  int64_t pulses_ = 0;
};

}  // namespace yoke

#include "coordinator/cli/stop_signals.h"

#include <atomic>
#include <csignal>

namespace yoke {
namespace {

using Clock = std::chrono::steady_clock;

// Wrappers such as Podman may pass one SIGTERM on twice.
constexpr std::chrono::milliseconds kEchoTime{500};

std::atomic<bool> stopped = false;
std::atomic<Clock::time_point> stopped_at;
std::atomic<bool> urgent = false;

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  return signals;
}

void NoteNextSignal(std::chrono::milliseconds patience) {
  const std::optional<int> signal = TakeStopSignal(patience);
  if (!signal) return;
  if (!stopped) stopped_at = Clock::now();
  stopped = true;
  if (signal == SIGINT || Clock::now() - stopped_at.load() > kEchoTime) urgent = true;
}

}  // namespace

void BlockStopSignals() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
}

std::optional<int> TakeStopSignal(std::chrono::milliseconds patience) {
  const sigset_t signals = StopSignals();
  const timespec timeout = {patience.count() / 1000, patience.count() % 1000 * 1'000'000};
  const int signal = sigtimedwait(&signals, nullptr, &timeout);
  return signal > 0 ? std::optional(signal) : std::nullopt;
}

absl::Status CheckForStop(std::chrono::milliseconds patience) {
  if (!stopped) NoteNextSignal(patience);
  return stopped ? absl::CancelledError("stopped by a signal") : absl::OkStatus();
}

bool IsStopUrgent(std::chrono::milliseconds patience) {
  if (!urgent) NoteNextSignal(patience);
  return urgent;
}

}  // namespace yoke

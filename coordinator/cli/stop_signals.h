// SIGINT and SIGTERM, as something that a command asks about and never as an interruption.
#pragma once

#include <chrono>
#include <optional>

#include "absl/status/status.h"

namespace yoke {

// Call it before any thread starts. It also ignores SIGPIPE.
void BlockStopSignals();

// Takes the next signal and returns its number, or nothing if none comes in time.
std::optional<int> TakeStopSignal(std::chrono::milliseconds patience);

// Returns Cancelled if a signal has come or comes within `patience`, and from then on.
absl::Status CheckForStop(std::chrono::milliseconds patience = {});

// Whether a stop should wait for nothing: after SIGINT, or a second SIGTERM that is no mere echo
// of the first. Waits like CheckForStop.
bool IsStopUrgent(std::chrono::milliseconds patience = {});

inline bool WasStopped() { return !CheckForStop().ok(); }

}  // namespace yoke

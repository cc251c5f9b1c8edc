// A worker's life: it gets its assignment, loads, and runs steps until its stream ends.
#pragma once

#include <string>

#include "worker/rpc/affinity.h"

namespace yoke {

// Ends the process, without unwinding: other threads may be waiting on a peer or a GPU that will
// never answer, and the kernel frees everything anyway. A failure is sent to the coordinator, which
// tells the user and kills the worker.
[[noreturn]] void ServeRank(const std::string& address, int rank, const Affinity& affinity);

}  // namespace yoke

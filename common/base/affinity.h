// Sets of hardware threads, and which of them a thread may run on.
#pragma once

#include <string>
#include <vector>

#include "common/base/status.h"

namespace yoke {

// The kernel's notation, as in "0-7,16". Parsed lists are sorted, not empty, and free of repeats.
std::string FormatCpuList(std::vector<int> cpus);
absl::StatusOr<std::vector<int>> ParseCpuList(const std::string& text);

// Where the calling thread may run.
std::vector<int> AllowedCpus();

// Confines a thread, and those that it starts later. Thread 0 is the caller.
absl::Status SetAllowedCpus(const std::vector<int>& cpus, int thread_id = 0);

}  // namespace yoke

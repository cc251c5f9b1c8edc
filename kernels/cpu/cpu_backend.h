// The back end for x86-64 processors.
#pragma once

#include <memory>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cpu/instruction_set.h"

namespace yoke {

// Computes on one thread for each of `cpus`, pinned to it; the caller is the first of them. An
// entry of -1 gives a thread that is not pinned. Fails if there are no `cpus`, if a thread cannot
// be pinned, or if the processor lacks `set`.
absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(const std::vector<int>& cpus,
                                                        InstructionSet set = BestInstructionSet());

}  // namespace yoke

// The back end for x86-64 processors.
#pragma once

#include <memory>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/thread_pool.h"

namespace yoke {

// A CPU back end can also compute experts that another device has chosen.
class HostBackend : public Backend {
 public:
  // Stands in for Route. `normed` must stay as it is until MoeGateUp has run.
  virtual Routing RouteAs(std::span<const Choice> choices, Rows normed, int experts,
                          int experts_per_row) = 0;
};

std::unique_ptr<HostBackend> MakeHostBackend(std::shared_ptr<cpu::ThreadPool> pool,
                                             InstructionSet set = BestInstructionSet());

// Computes on one thread for each of `cpus`, pinned to it; the caller is the first of them. An
// entry of -1 gives a thread that is not pinned. Fails if there are no `cpus`, if a thread cannot
// be pinned, or if the processor lacks `set`.
absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(const std::vector<int>& cpus,
                                                        InstructionSet set = BestInstructionSet());

}  // namespace yoke

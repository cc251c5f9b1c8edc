#include "worker/rpc/seat.h"

#include <numaif.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "common/affinity.h"

namespace yoke {
namespace {

// Returns errno, or 0.
int BindMemory(int node) {
  constexpr size_t kWordBits = sizeof(unsigned long) * CHAR_BIT;
  std::vector<unsigned long> mask(node / kWordBits + 1);
  mask.back() = 1UL << (node % kWordBits);
  // The kernel reads one bit fewer than it is told to.
  return set_mempolicy(MPOL_BIND, mask.data(), mask.size() * kWordBits + 1) == 0 ? 0 : errno;
}

}  // namespace

Seat TakeSeat(const std::vector<int>& cpus, int numa_node) {
  Seat seat{.cpus = cpus};
  // The kernel accepts any list that has one allowed CPU, so the result is read back.
  if (!SetAllowedCpus(cpus).ok() || AllowedCpus() != cpus) {
    std::ranges::fill(seat.cpus, -1);
    seat.warnings.push_back(absl::StrCat("a worker may not use all of CPUs ", FormatCpuList(cpus),
                                         ", so its threads are not pinned"));
  }
  // The text names no node, so that all ranks' warnings are one.
  if (const int error = numa_node < 0 ? 0 : BindMemory(numa_node); error != 0) {
    seat.warnings.push_back(absl::StrCat(
        "memory is not bound to NUMA nodes, because set_mempolicy failed (", std::strerror(error),
        error == EPERM ? "; a container needs CAP_SYS_NICE for it)" : ")"));
  }
  return seat;
}

}  // namespace yoke

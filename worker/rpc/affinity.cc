#include "worker/rpc/affinity.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/affinity.h"
#include "worker/host_pools.h"

namespace yoke {

Affinity SetAffinity(const std::vector<int>& cpus, int numa_node) {
  Affinity affinity{.cpus = cpus};
  // The kernel accepts any list that has one allowed CPU, so the result is read back.
  if (!SetAllowedCpus(cpus).ok() || AllowedCpus() != cpus) {
    std::ranges::fill(affinity.cpus, -1);
    affinity.warnings.push_back(absl::StrCat("a worker may not use all of CPUs ",
                                             FormatCpuList(cpus),
                                             ", so its threads are not pinned"));
  }
  if (std::string warning = numa_node < 0 ? "" : BindThreadMemory(numa_node); !warning.empty()) {
    affinity.warnings.push_back(std::move(warning));
  }
  return affinity;
}

}  // namespace yoke

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/arithmetic.h"
#include "common/op_limits.h"
#include "coordinator/plan/planner.h"

namespace yoke {
namespace {

std::string DescribeDevice(const v1::RankPlan& rank, const v1::Topology& topology) {
  for (const v1::Gpu& gpu : topology.gpus()) {
    if (gpu.index() == rank.gpu()) return absl::StrFormat("GPU %d (%s)", gpu.index(), gpu.name());
  }
  return "CPU";
}

}  // namespace

std::string DescribePlan(const v1::Plan& plan, const v1::Topology& topology) {
  std::string text = absl::StrFormat(
      "plan: %s split, context %d, parallel %d, %d tokens a step, KV for %d tokens\n", plan.split(),
      plan.context(), plan.parallel(), plan.step_rows(), int64_t{plan.kv_pages()} * kPageTokens);
  for (int index = 0; const v1::RankPlan& rank : plan.ranks()) {
    const v1::MemoryBudget& memory = rank.memory();
    absl::StrAppendFormat(
        &text, "rank %d: %s, cores %s, %s; MiB: %d weights, %d KV, %d other\n", index++,
        DescribeDevice(rank, topology), rank.cpus(),
        rank.numa_node() < 0 ? "memory not bound" : absl::StrCat("NUMA node ", rank.numa_node()),
        DivideUp(memory.weight_bytes(), kMib), DivideUp(memory.kv_bytes(), kMib),
        DivideUp(memory.working_bytes() + memory.runtime_bytes(), kMib));
  }
  if (plan.subsets().empty()) return text;

  // The chosen GPUs, and the runners-up.
  for (int i = 0; i < std::min(plan.subsets_size(), 3); ++i) {
    absl::StrAppendFormat(&text, "%s %s: %s\n", i == 0 ? "chose devices" : "over",
                          absl::StrJoin(plan.subsets(i).gpus(), ","), plan.subsets(i).reason());
  }
  for (const std::string& problem : topology.gpu_problems()) {
    absl::StrAppend(&text, "left out: ", problem, "\n");
  }
  return text;
}

}  // namespace yoke

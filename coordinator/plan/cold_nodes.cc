#include "coordinator/plan/cold_nodes.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/arithmetic.h"
#include "common/files/errors.h"

namespace yoke {
namespace {

constexpr int64_t kLeastUsefulBytes = 256 * kMib;
constexpr const char* kCpusetNames = "a cpuset (AllowedMemoryNodes=, --cpuset-mems)";

std::vector<int> NodeIds(const v1::Topology& topology, bool only_forbidden = false) {
  std::vector<int> ids;
  for (const v1::NumaNode& node : topology.nodes()) {
    if (node.id() >= 0 && (!only_forbidden || node.memory_forbidden())) ids.push_back(node.id());
  }
  return ids;
}

// The nodes that `auto` may take, or why there is none.
absl::StatusOr<std::vector<const v1::NumaNode*>> SpareNodes(const v1::Topology& topology,
                                                            const v1::Plan& plan) {
  if (NodeIds(topology).size() < 2) return absl::NotFoundError("the machine has one NUMA node");
  if (std::ranges::count(plan.ranks(), -1, &v1::RankPlan::numa_node) > 0) {
    return absl::NotFoundError("a rank is not bound to one NUMA node");
  }
  std::vector<const v1::NumaNode*> nodes;
  std::vector<std::string> reasons;
  for (const v1::NumaNode& node : topology.nodes()) {
    if (node.id() < 0 || std::ranges::count(plan.ranks(), node.id(), &v1::RankPlan::numa_node) > 0)
      continue;
    if (node.free_bytes() >= kLeastUsefulBytes) nodes.push_back(&node);
    reasons.push_back(
        node.memory_forbidden()
            ? absl::StrFormat("%s forbids node %d", kCpusetNames, node.id())
            : absl::StrFormat("node %d has only %d MiB free", node.id(), node.free_bytes() / kMib));
  }
  if (!nodes.empty()) return nodes;
  return absl::NotFoundError(reasons.empty() ? "every NUMA node has a rank, which needs its RAM"
                                             : absl::StrJoin(reasons, ", and "));
}

}  // namespace

absl::Status CheckColdNode(const PlanInputs& inputs) {
  if (!inputs.options.cold_node) return absl::OkStatus();
  const int id = *inputs.options.cold_node;
  const auto node = std::ranges::find(inputs.topology.nodes(), id, &v1::NumaNode::id);
  if (id < 0 || node == inputs.topology.nodes().end()) {
    return Invalid("--cold-node is %d, but the NUMA nodes are: %s", id,
                   absl::StrJoin(NodeIds(inputs.topology), ", "));
  }
  if (node->memory_forbidden()) {
    return Invalid("--cold-node is %d, but %s forbids that node's memory", id, kCpusetNames);
  }
  if (node->free_bytes() == 0) return Invalid("--cold-node is %d, but that node has no memory", id);
  return absl::OkStatus();
}

v1::Topology WithoutColdCores(const PlanInputs& inputs, int ranks) {
  v1::Topology topology = inputs.topology;
  const auto has_cores = [](const v1::NumaNode& node) {
    return node.id() >= 0 && node.cpus_size() > 0;
  };
  if (ranks > 1 || std::ranges::count_if(topology.nodes(), has_cores) < 2) return topology;
  for (v1::NumaNode& node : *topology.mutable_nodes()) {
    if (node.id() == inputs.options.cold_node) node.clear_cpus();
  }
  return topology;
}

bool AllRunOnColdNode(const PlanOptions& options, const v1::Plan& placed) {
  return std::ranges::all_of(placed.ranks(), [&](const v1::RankPlan& rank) {
    return rank.numa_node() == options.cold_node;
  });
}

absl::Status ChooseColdNodes(const PlanInputs& inputs, v1::Plan& plan) {
  if (const std::optional<int> id = inputs.options.cold_node) {
    for (v1::RankPlan& rank : *plan.mutable_ranks()) {
      if (rank.numa_node() != *id) rank.set_cold_node(*id);
    }
    if (!AllRunOnColdNode(inputs.options, plan)) return absl::OkStatus();
    return Invalid("--cold-node is %d, but every rank runs on that node; it must be another", *id);
  }
  if (!inputs.options.auto_cold_node) return absl::OkStatus();
  const auto nodes = SpareNodes(inputs.topology, plan);
  if (!nodes.ok()) {
    NoteNoColdNode(nodes.status().message(), plan);
    return absl::OkStatus();
  }
  for (v1::RankPlan& rank : *plan.mutable_ranks()) {
    const auto remoteness = [&](const v1::NumaNode* node) {
      const auto distance = node->distances().find(rank.numa_node());
      return std::tuple(
          distance == node->distances().end() ? std::numeric_limits<int>::max() : distance->second,
          -node->free_bytes());
    };
    rank.set_cold_node(std::ranges::min(*nodes, {}, remoteness)->id());
  }
  return absl::OkStatus();
}

void NoteNoColdNode(absl::string_view reason, v1::Plan& plan) {
  plan.add_notes("--cold-node auto does nothing, since " + std::string(reason));
}

void NoteNumaSettings(const v1::Topology& topology, v1::Plan& plan) {
  if (NodeIds(topology).size() < 2) return;
  if (!topology.memory_policy().empty()) {
    plan.add_notes(absl::StrFormat(
        "this process has a blanket memory policy, %s (NUMAPolicy=, numactl). Ranks and pools that "
        "have a node are bound there regardless, but all else follows it; it is best removed",
        topology.memory_policy()));
  }
  const std::vector<int> forbidden = NodeIds(topology, /*only_forbidden=*/true);
  if (!forbidden.empty()) {
    plan.add_notes(
        absl::StrFormat("%s forbids the memory of NUMA node %s, so no pool can lie there, even "
                        "beside a rank's cores",
                        kCpusetNames, absl::StrJoin(forbidden, ", ")));
  }
  if (topology.numa_balancing()) {
    plan.add_notes(
        "the kernel moves pages that are not bound, such as the model file's, which stalls their "
        "readers; sysctl kernel.numa_balancing=0 stops that");
  }
}

}  // namespace yoke

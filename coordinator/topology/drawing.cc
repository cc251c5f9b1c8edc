#include "coordinator/topology/drawing.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/affinity.h"
#include "common/base/arithmetic.h"
#include "coordinator/topology/links.h"

namespace yoke {
namespace {

std::string DescribeFree(int64_t bytes, bool assumed) {
  return absl::StrCat(bytes / kMib, " MiB free", assumed ? " (assumed)" : "");
}

std::string DescribeNode(const v1::NumaNode& node) {
  const std::string name = node.id() < 0 ? "no known node" : absl::StrCat("NUMA node ", node.id());
  const std::string cores =
      node.cpus().empty()
          ? "no cores"
          : absl::StrFormat("%d core%s (%s)", node.cpus_size(), node.cpus_size() == 1 ? "" : "s",
                            FormatCpuList({node.cpus().begin(), node.cpus().end()}));
  return absl::StrCat(name, ": ", cores, ", ",
                      DescribeFree(node.free_bytes(), node.memory_assumed()));
}

std::string DescribeGpu(const v1::Gpu& gpu, const std::vector<int>& rank_gpus) {
  std::vector<std::string> facts;
  if (!gpu.name().empty()) facts.push_back(gpu.name());
  facts.push_back(DescribeFree(gpu.free_bytes(), gpu.memory_assumed()));
  if (gpu.pcie_generation() > 0 && gpu.pcie_width() > 0) {
    facts.push_back(absl::StrFormat("PCIe %d.0 x%d", gpu.pcie_generation(), gpu.pcie_width()));
  }
  if (gpu.drives_display()) facts.emplace_back("drives a display");
  if (gpu.claimed()) facts.emplace_back("used by another Yoke");
  std::string text = absl::StrCat("GPU ", gpu.index(), ": ", absl::StrJoin(facts, ", "));
  for (size_t rank = 0; rank < rank_gpus.size(); ++rank) {
    if (rank_gpus[rank] == gpu.index()) absl::StrAppend(&text, "  <- rank ", rank);
  }
  return text;
}

std::string DrawBranch(const std::string& trunk, const GpuList& gpus,
                       const std::vector<int>& rank_gpus) {
  std::string text = "  " + trunk + "\n";
  for (const v1::Gpu* gpu : gpus) {
    absl::StrAppend(&text, gpu == gpus.back() ? "  └─ " : "  ├─ ", DescribeGpu(*gpu, rank_gpus),
                    "\n");
  }
  return text;
}

std::string DrawLinks(const v1::Topology& topology) {
  if (topology.gpus_size() < 2) return "";
  std::string text = "  links ";
  for (const v1::Gpu& gpu : topology.gpus()) absl::StrAppendFormat(&text, "%5d", gpu.index());
  for (const v1::Gpu& row : topology.gpus()) {
    absl::StrAppendFormat(&text, "\n  %5d ", row.index());
    for (const v1::Gpu& column : topology.gpus()) {
      absl::StrAppendFormat(&text, "%5s",
                            &row == &column ? "-" : LinkBetween(topology, row, column).Name());
    }
  }
  return text + "\n";
}

std::string DrawLimits(const v1::Topology& topology) {
  int64_t node_bytes = 0;
  for (const v1::NumaNode& node : topology.nodes()) node_bytes += node.free_bytes();
  std::string text;
  // The kernel's estimate for the whole machine is always a little below the nodes' sum.
  if (topology.free_ram_bytes() < node_bytes - node_bytes / 8) {
    absl::StrAppend(&text, "  limit: this process may take ", topology.free_ram_bytes() / kMib,
                    " MiB of RAM\n");
  }
  if (topology.cpu_quota() > 0) {
    absl::StrAppend(&text, "  limit: this process gets the time of ", topology.cpu_quota(),
                    " cores\n");
  }
  return text;
}

}  // namespace

std::string DrawMachine(const v1::Topology& topology, const std::vector<int>& rank_gpus) {
  std::string text = "Machine\n";
  GpuList elsewhere;
  for (const v1::Gpu& gpu : topology.gpus()) elsewhere.push_back(&gpu);
  for (const v1::NumaNode& node : topology.nodes()) {
    const auto near = std::ranges::stable_partition(
        elsewhere, [&](const v1::Gpu* gpu) { return gpu->numa_node() != node.id(); });
    text += DrawBranch(DescribeNode(node), {near.begin(), near.end()}, rank_gpus);
    elsewhere.erase(near.begin(), near.end());
  }
  if (!elsewhere.empty()) text += DrawBranch("no known node", elsewhere, rank_gpus);
  text += DrawLinks(topology) + DrawLimits(topology);
  for (const std::string& assumption : topology.assumptions()) {
    absl::StrAppend(&text, "  assumed: ", assumption, "\n");
  }
  return text;
}

}  // namespace yoke

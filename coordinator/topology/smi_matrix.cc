#include "coordinator/topology/smi_matrix.h"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/affinity.h"
#include "coordinator/topology/smi_rows.h"

namespace yoke {
namespace {

constexpr int kMostValueColumns = 3;
constexpr int kAssumedCoresPerGpu = 4;

// Where a GPU sits.
struct Affinity {
  std::vector<int> cpus;
  int node = -1;
};

absl::Status Damaged(const SmiRow& row, const std::string& what) {
  return absl::InvalidArgumentError(absl::StrFormat(
      "line %d: the row of GPU%d %s. Paste the whole output of `nvidia-smi topo -m`, with no line "
      "broken inside a word",
      row.line, row.gpu, what));
}

absl::Status CheckShape(const SmiTable& table) {
  const size_t gpus = table.rows.size();
  for (const SmiRow& row : table.rows) {
    if (row.cells.size() >= std::max(gpus, table.header_gpus.size()) || row.rest.empty()) continue;
    return Damaged(row, "has the unknown link " + row.rest.substr(0, 20));
  }
  for (const int gpu : table.header_gpus) {
    if (std::ranges::count(table.rows, gpu, &SmiRow::gpu) > 0) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "the header names GPU%d, but it has no row. Paste the whole output of `nvidia-smi topo -m`",
        gpu));
  }
  for (size_t i = 0; i < gpus; ++i) {
    const SmiRow& row = table.rows[i];
    if (row.cells.size() < std::max(gpus, table.rows[0].cells.size())) {
      return Damaged(row, absl::StrFormat("has too few links, only %d", row.cells.size()));
    }
    const auto is_nvlink = [](const std::string& cell) { return ReadSmiCell(cell).nvlinks() > 0; };
    if (std::any_of(row.cells.begin() + static_cast<int64_t>(gpus), row.cells.end(), is_nvlink)) {
      return Damaged(row, "has NVLinks to a GPU that has no row");
    }
    if (row.cells[i] != "X" || std::ranges::count(row.cells, "X") != 1) {
      return Damaged(row, absl::StrFormat("should have its one X in column %d", i + 1));
    }
    if (std::ssize(row.values) >
        (table.value_columns > 0 ? table.value_columns : kMostValueColumns)) {
      return Damaged(row, "has more values than there are columns");
    }
  }
  return absl::OkStatus();
}

absl::Status AddLinks(const std::vector<SmiRow>& rows, v1::Topology& topology) {
  for (size_t first = 0; first < rows.size(); ++first) {
    for (size_t second = first + 1; second < rows.size(); ++second) {
      const std::string& cell = rows[first].cells[second];
      if (const std::string& back = rows[second].cells[first]; back != cell) {
        return Damaged(rows[second], absl::StrFormat("has %s for GPU%d, whose own row has %s", back,
                                                     rows[first].gpu, cell));
      }
      v1::GpuLink& link = *topology.add_links() = ReadSmiCell(cell);
      link.set_first(rows[first].gpu);
      link.set_second(rows[second].gpu);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Affinity> ReadAffinity(const SmiRow& row, int value_columns) {
  Affinity affinity;
  // Of a range or a list of nodes, the first stands for all.
  const auto read_node = [&](size_t index) {
    if (index >= row.values.size()) return;
    const absl::StatusOr<std::vector<int>> nodes = ParseCpuList(row.values[index]);
    if (nodes.ok()) affinity.node = nodes->front();
  };
  // Under a cpuset that has none of the GPU's CPUs, their column is blank.
  if (int node = 0; value_columns > 1 && std::ssize(row.values) == value_columns - 1 &&
                    absl::SimpleAtoi(row.values[0], &node)) {
    read_node(0);
    return affinity;
  }
  read_node(1);
  if (row.values.empty() || row.values[0] == "N/A") return affinity;
  absl::StatusOr<std::vector<int>> cpus = ParseCpuList(row.values[0]);
  if (!cpus.ok()) return Damaged(row, "has the CPU affinity " + row.values[0]);
  affinity.cpus = *std::move(cpus);
  return affinity;
}

// Without a NUMA column, GPUs with the same CPUs share a node.
void InferNodes(std::vector<Affinity>& affinities, v1::Topology& topology) {
  if (std::ranges::any_of(affinities, [](const Affinity& each) { return each.node >= 0; })) return;
  std::set<std::vector<int>> groups;
  for (const Affinity& affinity : affinities) groups.insert(affinity.cpus);
  groups.erase(std::vector<int>());
  if (groups.size() < 2) return;
  topology.add_assumptions(
      "each distinct CPU affinity is a NUMA node, numbered from 0 in their order");
  for (Affinity& affinity : affinities) {
    if (affinity.cpus.empty()) continue;
    affinity.node = static_cast<int>(std::distance(groups.begin(), groups.find(affinity.cpus)));
  }
}

// Linux numbers the first thread of every core before any second one, so in "0-27,56-83" the later
// run has the siblings of the earlier. A single run could be either, and counts as cores.
std::vector<int> OneThreadOfEachCore(std::vector<int> cpus) {
  const auto has_gap = [](int cpu, int next) { return next != cpu + 1; };
  const auto gap = std::ranges::adjacent_find(cpus, has_gap);
  if (gap == cpus.end()) return cpus;
  const auto later = gap + 1;
  if (std::adjacent_find(later, cpus.end(), has_gap) == cpus.end() &&
      cpus.end() - later <= later - cpus.begin()) {
    cpus.erase(later, cpus.end());
  }
  return cpus;
}

void AddNodes(const std::vector<Affinity>& affinities, v1::Topology& topology) {
  std::map<int, std::set<int>> cores;
  std::set<int> seen;
  for (const Affinity& affinity : affinities) {
    std::set<int>& own = cores[affinity.node];
    for (const int cpu : OneThreadOfEachCore(affinity.cpus)) {
      if (seen.insert(cpu).second) own.insert(cpu);
    }
  }
  if (seen.empty()) {
    topology.add_assumptions(
        absl::StrCat("there are ", kAssumedCoresPerGpu, " cores for each GPU"));
    for (int cpu = 0; const Affinity& affinity : affinities) {
      for (int i = 0; i < kAssumedCoresPerGpu; ++i) cores[affinity.node].insert(cpu++);
    }
  } else {
    topology.add_assumptions(
        "each CPU is a core, except that the second of two ranges has the first one's siblings");
  }
  for (const auto& [id, cpus] : cores) {
    v1::NumaNode& node = *topology.add_nodes();
    node.set_id(id);
    node.mutable_cpus()->Add(cpus.begin(), cpus.end());
  }
}

}  // namespace

absl::StatusOr<v1::Topology> ParseSmiMatrix(const std::string& text) {
  const SmiTable table = FindSmiTable(text);
  if (table.rows.empty()) return absl::NotFoundError("there is no matrix of links");
  RETURN_IF_ERROR(CheckShape(table));
  v1::Topology topology;
  RETURN_IF_ERROR(AddLinks(table.rows, topology));
  std::vector<Affinity> affinities;
  for (const SmiRow& row : table.rows) {
    ASSIGN_OR_RETURN(affinities.emplace_back(), ReadAffinity(row, table.value_columns));
  }
  InferNodes(affinities, topology);
  AddNodes(affinities, topology);
  for (size_t i = 0; i < table.rows.size(); ++i) {
    v1::Gpu& gpu = *topology.add_gpus();
    gpu.set_index(table.rows[i].gpu);
    gpu.set_numa_node(affinities[i].node);
  }
  return topology;
}

}  // namespace yoke

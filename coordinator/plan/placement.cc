#include "coordinator/plan/placement.h"

#include <algorithm>
#include <numeric>

#include "common/base/affinity.h"
#include "common/base/arithmetic.h"

namespace yoke {
namespace {

// Binding a worker to a node with less free memory than this would only get it killed.
constexpr int64_t kLeastBytesToBind = 512 * kMib;

// A node that has cores, and the ranks that run on them.
struct Site {
  const v1::NumaNode* node = nullptr;
  std::vector<int> ranks;

  double CoresForOneMore() const {
    return node->cpus_size() / static_cast<double>(ranks.size() + 1);
  }
};

struct Affinity {
  std::vector<int> cpus;
  int node = -1;  // For memory.
  int site = -1;  // Of the cores.
};

// How far a node is from another, or 0 if that is not known.
int Distance(const v1::NumaNode& node, int other) {
  const auto entry = node.distances().find(other);
  return entry == node.distances().end() ? 0 : entry->second;
}

// A rank runs on the node that it wishes for while that has a core left, and otherwise on the
// nearest that has one, or wherever it gets the most cores.
std::vector<Site> ChooseSites(const v1::Topology& topology, const std::vector<int>& wishes) {
  std::vector<Site> sites;
  for (const v1::NumaNode& node : topology.nodes()) {
    if (node.cpus_size() > 0) sites.push_back({.node = &node});
  }
  std::vector<int> unplaced;
  for (int rank = 0; rank < std::ssize(wishes); ++rank) {
    const auto site = std::ranges::find_if(sites, [&](const Site& candidate) {
      return wishes[rank] >= 0 && candidate.node->id() == wishes[rank] &&
             candidate.CoresForOneMore() >= 1;
    });
    (site == sites.end() ? unplaced : site->ranks).push_back(rank);
  }
  for (const int rank : unplaced) {
    const auto appeal = [&](const Site& site) {
      const double cores = site.CoresForOneMore();
      return std::tuple(std::min(cores, 1.0), -Distance(*site.node, wishes[rank]), cores);
    };
    std::ranges::max_element(sites, {}, appeal)->ranks.push_back(rank);
  }
  return sites;
}

// Neighbouring cores stay together, since they are the likeliest to share a cache.
std::vector<Affinity> DivideCores(const std::vector<Site>& sites, int ranks) {
  std::vector<Affinity> affinities(ranks);
  for (const auto& [node, residents] : sites) {
    const int count = static_cast<int>(residents.size());
    for (int i = 0; i < count; ++i) {
      const int begin = node->cpus_size() * i / count;
      const int end = std::max(node->cpus_size() * (i + 1) / count, begin + 1);
      affinities[residents[i]] = {
          .cpus = {node->cpus().begin() + begin, node->cpus().begin() + end},
          .node = node->free_bytes() >= kLeastBytesToBind ? node->id() : -1,
          .site = node->id()};
    }
  }
  return affinities;
}

// An affinity for each of `gpus`. They take their turns in an order that does not depend on the
// list's.
std::vector<Affinity> PinGpus(const v1::Topology& topology, const GpuList& gpus) {
  std::vector<size_t> order(gpus.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, ComesBefore, [&](size_t i) { return gpus[i]; });
  std::vector<int> wishes(gpus.size());
  std::ranges::transform(order, wishes.begin(), [&](size_t i) { return gpus[i]->numa_node(); });
  std::vector<Affinity> in_turn =
      DivideCores(ChooseSites(topology, wishes), static_cast<int>(gpus.size()));
  std::vector<Affinity> affinities(gpus.size());
  for (size_t turn = 0; turn < order.size(); ++turn)
    affinities[order[turn]] = std::move(in_turn[turn]);
  return affinities;
}

// Leaves the other GPUs their cores, unless a rank would then share a core or leave its GPU's node.
std::vector<Affinity> PinAmongOthers(const v1::Topology& topology, const GpuList& gpus,
                                     bool shares_machine) {
  GpuList everyone = gpus;
  for (const auto* list : {&topology.gpus(), &topology.hidden_gpus()}) {
    for (const v1::Gpu& gpu : *list) {
      shares_machine |= gpu.claimed();
      if (std::ranges::count(gpus, &gpu) == 0) everyone.push_back(&gpu);
    }
  }
  std::vector<Affinity> alone = PinGpus(topology, gpus);
  if (!shares_machine || std::ssize(everyone) > CountCores(topology)) return alone;
  std::vector<Affinity> shared = PinGpus(topology, everyone);
  for (size_t rank = 0; rank < gpus.size(); ++rank) {
    const int wish = gpus[rank]->numa_node();
    if (alone[rank].site == wish && shared[rank].site != wish) return alone;
  }
  shared.resize(gpus.size());
  return shared;
}

v1::Plan RanksWith(const v1::Topology& topology, std::vector<Affinity> affinities) {
  v1::Plan plan;
  for (Affinity& affinity : affinities) {
    // Threads that spin would use up a quota early in each period, and then all stand still.
    const size_t allowance = std::max<size_t>(topology.cpu_quota() / affinities.size(), 1);
    if (topology.cpu_quota() > 0 && affinity.cpus.size() > allowance)
      affinity.cpus.resize(allowance);
    v1::RankPlan& rank = *plan.add_ranks();
    rank.set_gpu(-1);
    rank.set_numa_node(affinity.node);
    rank.set_cpus(FormatCpuList(affinity.cpus));
  }
  return plan;
}

}  // namespace

int CountCores(const v1::Topology& topology) {
  int cores = 0;
  for (const v1::NumaNode& node : topology.nodes()) cores += node.cpus_size();
  return cores;
}

int UsableCores(const v1::Topology& topology) {
  const int cores = CountCores(topology);
  return topology.cpu_quota() > 0 ? std::min(cores, topology.cpu_quota()) : cores;
}

v1::Plan PlaceGpuRanks(const v1::Topology& topology, const GpuList& gpus, bool shares_machine) {
  v1::Plan plan = RanksWith(topology, PinAmongOthers(topology, gpus, shares_machine));
  for (int rank = 0; const v1::Gpu* gpu : gpus) {
    plan.mutable_ranks(rank)->set_gpu(gpu->index());
    plan.mutable_ranks(rank++)->set_gpu_uuid(gpu->uuid());
  }
  return plan;
}

v1::Plan PlaceCpuRanks(const v1::Topology& topology, int ranks) {
  const std::vector<Site> sites = ChooseSites(topology, std::vector<int>(ranks, -1));
  std::vector<Affinity> affinities = DivideCores(sites, ranks);
  // With fewer ranks than nodes, a rank spans several, and its memory is not bound.
  for (const auto& [node, residents] : sites) {
    if (!residents.empty()) continue;
    Affinity& poorest =
        *std::ranges::min_element(affinities, {}, [](const Affinity& s) { return s.cpus.size(); });
    poorest.cpus.insert(poorest.cpus.end(), node->cpus().begin(), node->cpus().end());
    poorest.node = -1;
  }
  return RanksWith(topology, std::move(affinities));
}

int CoresOf(const v1::RankPlan& rank) {
  return static_cast<int>(ParseCpuList(rank.cpus())->size());
}

std::vector<int> GpuIndices(const v1::Plan& plan) {
  std::vector<int> indices;
  for (const v1::RankPlan& rank : plan.ranks()) indices.push_back(rank.gpu());
  return indices;
}

int ClaimedRanks(const v1::Topology& topology, const v1::Plan& plan) {
  return static_cast<int>(std::ranges::count_if(plan.ranks(), [&](const v1::RankPlan& rank) {
    const v1::Gpu* gpu = FindGpu(topology, rank.gpu());
    return gpu != nullptr && gpu->claimed();
  }));
}

}  // namespace yoke

#include "coordinator/plan/pools.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/architectures/rank_layout.h"
#include "common/arithmetic.h"

namespace yoke {
namespace {

// Allowances for what the driver and the libraries take. Large cards have the largest contexts.
constexpr int64_t kCudaRuntimeBytes = 768 * kMib;
constexpr int64_t kNcclRuntimeBytes = 512 * kMib;

// Left free, since a desktop's use of a card changes after the plan is made.
constexpr int64_t kVramReserveBytes = 256 * kMib;

// Left for the processes themselves, and for other programs.
int64_t LessRamReserve(int64_t free_bytes) {
  return free_bytes - std::min(free_bytes / 8, 2048 * kMib);
}

template <typename Predicate>
std::vector<int> RanksWhere(const v1::Plan& plan, Predicate predicate) {
  std::vector<int> ranks;
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    if (predicate(plan.ranks(rank))) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

std::vector<Pool> MakePools(const v1::Topology& topology, const PlanOptions& options,
                            const v1::Plan& plan) {
  std::vector<Pool> pools;
  // A limit that the user gives stands in for the reserve.
  for (const v1::Gpu& gpu : topology.gpus()) {
    const std::vector<int> ranks =
        RanksWhere(plan, [&](const v1::RankPlan& rank) { return rank.gpu() == gpu.index(); });
    const int64_t reserve = options.vram_mib ? 0 : std::min(kVramReserveBytes, gpu.free_bytes());
    pools.push_back(
        {absl::StrCat("the VRAM of GPU ", gpu.index()), true, gpu.free_bytes() - reserve, ranks});
    if (!options.vram_mib) continue;
    for (const int rank : ranks) {
      pools.push_back({absl::StrFormat("rank %d's --vram-mib %d", rank, *options.vram_mib),
                       true,
                       *options.vram_mib * kMib,
                       {rank}});
    }
  }

  const auto ram = [&](int64_t free) { return options.ram_mib ? free : LessRamReserve(free); };
  const std::vector<int> all = RanksWhere(plan, [](const v1::RankPlan&) { return true; });
  pools.push_back({"RAM", false, ram(topology.free_ram_bytes()), all});
  if (options.ram_mib) {
    pools.push_back(
        {absl::StrCat("--ram-mib ", *options.ram_mib), false, *options.ram_mib * kMib, all});
  }
  for (const v1::NumaNode& node : topology.nodes()) {
    pools.push_back({absl::StrCat("the RAM of NUMA node ", node.id()), false,
                     ram(node.free_bytes()), RanksWhere(plan, [&](const v1::RankPlan& rank) {
                       return rank.numa_node() == node.id();
                     })});
  }
  std::erase_if(pools, [](const Pool& pool) { return pool.ranks.empty(); });
  return pools;
}

int64_t RuntimeBytes(const v1::Plan& plan) {
  if (plan.ranks(0).gpu() < 0) return 0;
  return kCudaRuntimeBytes + (plan.ranks_size() > 1 ? kNcclRuntimeBytes : 0);
}

std::vector<RankFootprint> MeasureRanks(const ModelSpec& model, const v1::Plan& plan) {
  std::vector<RankFootprint> footprints;
  for (const v1::RankPlan& rank : plan.ranks()) {
    const absl::StatusOr<RankLayout> layout = LayOutRank(model, plan, rank);
    YOKE_CHECK(layout.ok());
    const Footprint device{.weight_bytes = layout->weights.bytes,
                           .working_bytes = layout->working_bytes,
                           .runtime_bytes = RuntimeBytes(plan),
                           .page_bytes = layout->page_bytes};
    const Footprint staging{.working_bytes = kStepsInFlight * layout->staging.bytes};
    footprints.push_back(rank.gpu() < 0 ? RankFootprint{.ram = device}
                                        : RankFootprint{.vram = device, .ram = staging});
  }
  return footprints;
}

Footprint DrawOn(const Pool& pool, const std::vector<RankFootprint>& ranks) {
  Footprint sum;
  for (const int rank : pool.ranks) {
    const Footprint& part = pool.is_vram ? ranks[rank].vram : ranks[rank].ram;
    sum.weight_bytes += part.weight_bytes;
    sum.working_bytes += part.working_bytes;
    sum.runtime_bytes += part.runtime_bytes;
    sum.page_bytes += part.page_bytes;
  }
  return sum;
}

std::string FormatBytes(int64_t bytes) {
  return absl::StrFormat("%d bytes (%d MiB)", bytes, (bytes + kMib / 2) / kMib);
}

}  // namespace yoke

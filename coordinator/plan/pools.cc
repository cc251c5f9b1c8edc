#include "coordinator/plan/pools.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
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

int64_t RuntimeBytes(const v1::Plan& plan) {
  if (plan.ranks(0).gpu() < 0) return 0;
  return kCudaRuntimeBytes + (plan.ranks_size() > 1 ? kNcclRuntimeBytes : 0);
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
    if (node.id() < 0) continue;
    pools.push_back({absl::StrCat("the RAM of NUMA node ", node.id()), false,
                     ram(node.free_bytes()), RanksWhere(plan, [&](const v1::RankPlan& rank) {
                       return rank.numa_node() == node.id();
                     })});
  }
  std::erase_if(pools, [](const Pool& pool) { return pool.ranks.empty(); });
  return pools;
}

std::vector<int64_t> RoomOfRanks(const std::vector<Pool>& pools, const v1::Plan& plan) {
  std::vector<int64_t> rooms(plan.ranks_size(), std::numeric_limits<int64_t>::max());
  for (const Pool& pool : pools) {
    if (pool.is_vram != (plan.ranks(0).gpu() >= 0)) continue;
    // A pool of all the RAM says nothing about who should hold more.
    const bool is_common = !pool.is_vram && pool.ranks.size() == rooms.size();
    const int64_t part = is_common ? pool.free_bytes : pool.free_bytes / std::ssize(pool.ranks);
    for (const int rank : pool.ranks) rooms[rank] = std::min(rooms[rank], part);
  }
  return rooms;
}

void ShareRam(const std::vector<Pool>& pools, v1::Plan& plan) {
  // A node's pool comes last, so it is the one that divides, and the wider ones only scale down.
  std::vector<double> shares(plan.ranks_size());
  for (const Pool& pool : pools) {
    if (pool.is_vram) continue;
    const int64_t part = pool.free_bytes / std::ssize(pool.ranks);
    for (const int rank : pool.ranks) shares[rank] = static_cast<double>(part);
  }
  for (const Pool& pool : pools) {
    double sum = 0;
    for (const int rank : pool.ranks) sum += shares[rank];
    const auto limit = static_cast<double>(pool.free_bytes);
    if (pool.is_vram || sum <= limit) continue;
    for (const int rank : pool.ranks) shares[rank] *= limit / sum;
  }
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    plan.mutable_ranks(rank)->set_ram_share_bytes(static_cast<int64_t>(shares[rank]));
  }
}

int64_t LeastUsefulVramBytes() { return kCudaRuntimeBytes + kVramReserveBytes; }

int64_t ExpertBytes(const WeightsLayout& weights) {
  int64_t bytes = 0;
  for (const LayerLayout& layer : weights.layers) {
    bytes += layer.experts.slot_bytes * layer.experts.experts.size();
  }
  return bytes;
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
    footprints.back().expert_bytes = ExpertBytes(layout->weights);
  }
  return footprints;
}

Footprint& Footprint::operator+=(const Footprint& other) {
  weight_bytes += other.weight_bytes;
  working_bytes += other.working_bytes;
  runtime_bytes += other.runtime_bytes;
  page_bytes += other.page_bytes;
  return *this;
}

Footprint DrawOn(const Pool& pool, const std::vector<RankFootprint>& ranks) {
  Footprint sum;
  for (const int rank : pool.ranks) sum += pool.is_vram ? ranks[rank].vram : ranks[rank].ram;
  return sum;
}

v1::MemoryBudget MakeBudget(const Footprint& need, int kv_pages) {
  v1::MemoryBudget budget;
  budget.set_weight_bytes(need.weight_bytes);
  budget.set_kv_bytes(need.page_bytes * kv_pages);
  budget.set_working_bytes(need.working_bytes);
  budget.set_runtime_bytes(need.runtime_bytes);
  budget.set_total_bytes(need.fixed_bytes() + budget.kv_bytes());
  return budget;
}

std::string FormatBytes(int64_t bytes) {
  return absl::StrFormat("%d bytes (%d MiB)", bytes, (bytes + kMib / 2) / kMib);
}

}  // namespace yoke

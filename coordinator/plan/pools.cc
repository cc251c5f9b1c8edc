#include "coordinator/plan/pools.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "common/model/cache_layout.h"
#include "coordinator/plan/hosts.h"
#include "coordinator/plan/speeds.h"

namespace yoke {
namespace {

// Allowances for what the driver and the libraries take. Large cards have the largest contexts.
constexpr int64_t kCudaRuntimeBytes = 768 * kMib;
constexpr int64_t kNcclRuntimeBytes = 512 * kMib;
// The part of those that comes only with a model: its kernels and graphs.
constexpr int64_t kModelRuntimeBytes = 256 * kMib;

// Left free, since a desktop's use of a card changes after the plan is made.
constexpr int64_t kVramReserveBytes = 256 * kMib;
constexpr int64_t kRamReserveBytes = 2048 * kMib;

int64_t RuntimeBytes(const v1::Plan& plan) {
  if (!OnGpus(plan)) return 0;
  return kCudaRuntimeBytes + (plan.ranks_size() > 1 ? kNcclRuntimeBytes : 0);
}

// Behind an NVSwitch, NCCL takes gigabytes. So what the link test took beyond the allowances counts
// as in use.
int64_t FreeVramBytes(const v1::Gpu& gpu, const v1::Rates& rates, const v1::Plan& plan, int host) {
  const v1::Plan placed = PlacementOnHost(plan, host);
  const v1::ExchangeRates* test = FindExchange(OfHost(rates, host), placed);
  if (test == nullptr || !test->free_vram_bytes().contains(gpu.index())) return gpu.free_bytes();
  const int64_t allowed_bytes =
      std::ranges::count(placed.ranks(), gpu.index(), &v1::RankPlan::gpu) *
      (RuntimeBytes(plan) - kModelRuntimeBytes);
  return std::min(gpu.free_bytes(), test->free_vram_bytes().at(gpu.index()) + allowed_bytes);
}

template <typename Predicate>
std::vector<int> RanksWhere(const v1::Plan& plan, int host, Predicate predicate) {
  std::vector<int> ranks;
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    if (plan.ranks(rank).host() == host && predicate(plan.ranks(rank))) ranks.push_back(rank);
  }
  return ranks;
}

Footprint DrawOn(const Pool& pool, const std::vector<RankFootprint>& ranks) {
  Footprint sum;
  for (const int rank : pool.ranks) sum += pool.is_vram ? ranks[rank].vram : ranks[rank].ram;
  for (const int rank : pool.guests) sum.weight_bytes += ranks[rank].cold_bytes;
  return sum;
}

std::vector<Pool> PoolsOfHost(const PlanInputs& inputs, const v1::Plan& plan, int host) {
  const v1::Topology& topology = OfHost(inputs.topology, host);
  const PlanOptions& options = inputs.options;
  std::vector<Pool> pools;
  // --vram-mib stands in for the reserve.
  for (const v1::Gpu& gpu : topology.gpus()) {
    const std::vector<int> ranks =
        RanksWhere(plan, host, [&](const v1::RankPlan& rank) { return rank.gpu() == gpu.index(); });
    const int64_t free_bytes = FreeVramBytes(gpu, inputs.rates, plan, host);
    const int64_t reserve = options.vram_mib ? 0 : std::min(kVramReserveBytes, free_bytes);
    pools.push_back(
        {absl::StrCat("the VRAM of GPU ", gpu.index()), true, free_bytes - reserve, ranks});
    if (!options.vram_mib) continue;
    for (const int rank : ranks) {
      pools.push_back({absl::StrFormat("rank %d's --vram-mib %d", rank, *options.vram_mib),
                       true,
                       *options.vram_mib * kMib,
                       {rank}});
    }
  }

  // Some RAM is left for the processes themselves, and for other programs. Where --ram-mib has set
  // a pasted machine's RAM, it stands in for that reserve.
  const bool is_given = options.ram_mib &&
                        std::ranges::any_of(topology.nodes(), &v1::NumaNode::memory_assumed) &&
                        topology.free_ram_bytes() == *options.ram_mib * kMib;
  const auto less_reserve = [&](int64_t bytes) {
    return is_given ? bytes : bytes - std::min(bytes / 8, kRamReserveBytes);
  };
  const std::vector<int> all = RanksWhere(plan, host, [](const v1::RankPlan&) { return true; });
  const std::vector<int> guests =
      RanksWhere(plan, host, [](const v1::RankPlan& rank) { return rank.has_cold_node(); });
  pools.push_back({"RAM", false, less_reserve(topology.free_ram_bytes()), all, guests});
  if (options.ram_mib) {
    pools.push_back({absl::StrCat("--ram-mib ", *options.ram_mib), false, *options.ram_mib * kMib,
                     all, guests});
  }
  for (const v1::NumaNode& node : topology.nodes()) {
    if (node.id() < 0) continue;
    pools.push_back(
        {absl::StrCat("the RAM of NUMA node ", node.id()), false, less_reserve(node.free_bytes()),
         RanksWhere(plan, host,
                    [&](const v1::RankPlan& rank) { return rank.numa_node() == node.id(); }),
         RanksWhere(plan, host, [&](const v1::RankPlan& rank) {
           return rank.has_cold_node() && rank.cold_node() == node.id();
         })});
  }
  std::erase_if(pools, [](const Pool& pool) { return pool.ranks.empty() && pool.guests.empty(); });
  return pools;
}

}  // namespace

std::vector<Pool> MakePools(const PlanInputs& inputs, const v1::Plan& plan) {
  std::vector<Pool> pools;
  for (int host = 0; host < CountHosts(plan); ++host) {
    for (Pool& pool : PoolsOfHost(inputs, plan, host)) {
      if (!plan.hosts().empty()) pool.name += " on " + plan.hosts(host);
      pools.push_back(std::move(pool));
    }
  }
  return pools;
}

std::vector<int64_t> RoomOfRanks(const std::vector<Pool>& pools, const v1::Plan& plan) {
  std::vector<int64_t> rooms(plan.ranks_size(), std::numeric_limits<int64_t>::max());
  for (const Pool& pool : pools) {
    if (pool.is_vram != OnGpus(plan) || pool.ranks.empty()) continue;
    // A pool of all the RAM says nothing about who should hold more.
    const bool is_common = !pool.is_vram && pool.ranks.size() == rooms.size();
    const int64_t part = is_common ? pool.free_bytes : pool.free_bytes / std::ssize(pool.ranks);
    for (const int rank : pool.ranks) rooms[rank] = std::min(rooms[rank], part);
  }
  return rooms;
}

std::vector<double> RamShares(const std::vector<Pool>& pools, int ranks) {
  // A node's pool comes last, so it is the one that divides, and the wider ones only scale down.
  std::vector<double> shares(ranks);
  for (const Pool& pool : pools) {
    if (pool.is_vram || pool.ranks.empty()) continue;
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
  return shares;
}

int64_t LeastUsefulVramBytes() { return kCudaRuntimeBytes + kVramReserveBytes; }

const RankLayout& Trial::Layout(int rank) const {
  const auto [place, is_new] = layouts_.try_emplace(rank);
  if (is_new) {
    place->second = LayOutRank(model_, plan_, rank).value();
  } else {
    ResizeRank(model_, plan_, rank, place->second);
  }
  return place->second;
}

std::vector<RankFootprint> Trial::Measure() const {
  std::vector<RankFootprint> footprints;
  for (int index = 0; const v1::RankPlan& rank : plan_.ranks()) {
    const RankLayout& layout = Layout(index++);
    const v1::ExpertTiers& tiers = rank.tiers();
    Footprint device{.weight_bytes = layout.weights.bytes + tiers.cache().bytes() +
                                     tiers.cache().resident_bytes(),
                     .working_bytes = layout.working_bytes,
                     .runtime_bytes = RuntimeBytes(plan_),
                     .page_bytes = layout.page_bytes};
    RankFootprint own{.ram = {.weight_bytes = tiers.hot_bytes() + layout.weights.host_bytes,
                              .working_bytes = layout.lookup_bytes},
                      .cold_bytes = tiers.cold_bytes(),
                      .swaps_to_cold = rank.has_cold_node(),
                      .state_bytes = plan_.has_state() ? layout.state_bytes : 0};
    if (rank.gpu() >= 0) own.ram.working_bytes += kStepsInFlight * layout.staging.bytes;
    if (tiers.has_cache()) {
      const CacheLayout cache = LayOutCache(layout, plan_);
      device.working_bytes += cache.device_bytes;
      own.ram.working_bytes += cache.host_bytes + CpuScratchBytes(cache.host_limits, CoresOf(rank));
    }
    (rank.gpu() < 0 ? own.ram : own.vram) += device;
    footprints.push_back(own);
  }
  const int64_t pages = PagesPerCheckpoint(footprints, plan_.context());
  for (RankFootprint& rank : footprints) {
    rank.swap_page_bytes =
        rank.device().page_bytes + (pages > 0 ? DivideUp(rank.state_bytes, pages) : 0);
  }
  return footprints;
}

int64_t Trial::SpareBytes(const Pool& pool, const std::vector<RankFootprint>& ranks) const {
  return pool.free_bytes - DrawOn(pool, ranks).BytesWith(plan_.kv_pages());
}

bool Trial::Fits() const {
  const std::vector<RankFootprint> ranks = Measure();
  return std::ranges::all_of(pools_,
                             [&](const Pool& pool) { return SpareBytes(pool, ranks) >= 0; });
}

absl::Status Trial::Shortfall() const {
  const std::vector<RankFootprint> ranks = Measure();
  const Pool& pool = *std::ranges::min_element(
      pools_, {}, [&](const Pool& each) { return SpareBytes(each, ranks); });
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the model does not fit in %s: with a context of %d tokens it needs %s there, of which %d "
      "MiB are weights that cannot lie elsewhere, but only %s are free to use",
      pool.name, plan_.context(), FormatBytes(pool.free_bytes - SpareBytes(pool, ranks)),
      DrawOn(pool, ranks).weight_bytes / kMib, FormatBytes(pool.free_bytes)));
}

int64_t Trial::PagesWithin(int parts) const {
  const std::vector<RankFootprint> ranks = Measure();
  int64_t pages = int64_t{DivideUp(plan_.context(), kPageTokens)} * plan_.parallel();
  for (const Pool& pool : pools_) {
    const Footprint need = DrawOn(pool, ranks);
    if (need.page_bytes == 0) continue;
    pages = std::min(pages, (pool.free_bytes - need.BytesWith(0)) / parts / need.page_bytes);
  }
  return pages;
}

// Checkpoints get about as many bytes as pages, but a long context needs only a few of them.
int64_t PagesPerCheckpoint(const std::vector<RankFootprint>& ranks, int context) {
  constexpr int kMostInAContext = 16;
  int64_t state_bytes = 0;
  int64_t page_bytes = 0;
  for (const RankFootprint& rank : ranks) {
    state_bytes += rank.state_bytes;
    page_bytes += rank.device().page_bytes;
  }
  if (state_bytes == 0) return 0;
  return std::max<int64_t>(DivideUp(state_bytes, page_bytes),
                           context / kPageTokens / kMostInAContext);
}

Footprint& Footprint::operator+=(const Footprint& other) {
  weight_bytes += other.weight_bytes;
  working_bytes += other.working_bytes;
  runtime_bytes += other.runtime_bytes;
  page_bytes += other.page_bytes;
  return *this;
}

int64_t SwapPageBytes(const Pool& pool, const std::vector<RankFootprint>& ranks) {
  int64_t bytes = 0;
  for (const int rank : pool.ranks) {
    if (!pool.is_vram && !ranks[rank].swaps_to_cold) bytes += ranks[rank].swap_page_bytes;
  }
  for (const int rank : pool.guests) bytes += ranks[rank].swap_page_bytes;
  return bytes;
}

std::string FormatBytes(int64_t bytes) {
  return absl::StrFormat("%d bytes (%d MiB)", bytes, (bytes + kMib / 2) / kMib);
}

}  // namespace yoke

#include "coordinator/plan/speeds.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "coordinator/plan/hosts.h"
#include "coordinator/plan/placement.h"

namespace yoke {
namespace {

// A typical large card of each generation.
struct Generation {
  int compute_capability;
  double peak_bytes_per_second;
  double operations_per_second;
  double round_trip_seconds;  // From Hopper on, a kernel starts its reads during the one before.
};

constexpr Generation kGenerations[] = {
    {70, 900e9, 40e12, 0.8e-6},    {75, 616e9, 28e12, 0.8e-6},   {80, 1935e9, 90e12, 0.8e-6},
    {86, 936e9, 40e12, 0.8e-6},    {89, 1008e9, 80e12, 0.7e-6},  {90, 3350e9, 240e12, 0.4e-6},
    {100, 8000e9, 250e12, 0.4e-6}, {120, 1792e9, 100e12, 0.4e-6}};
constexpr int kUsualCapability = 86;

constexpr double kUsualPartOfPeak = 0.92;
constexpr double kUsualGpuKernelSeconds = 1e-6;

// A lane of PCIe 3 carries this much, and each generation doubles it.
constexpr double kPcie3LaneBytesPerSecond = 0.78e9;
constexpr int kUsualPcieGeneration = 4;
constexpr int kUsualPcieWidth = 16;

constexpr double kNodeBytesPerSecond = 60e9;
constexpr double kCoreBytesPerSecond = 8e9;
constexpr double kCoreOperationsPerSecond = 60e9;
constexpr double kCpuKernelSeconds = 2e-6;
constexpr double kCpuRoundTripSeconds = 0.1e-6;
// What is left of the nodes' bandwidth for a rank that spans them.
constexpr double kUnboundPart = 0.5;

// An all-reduce of two ranks, by Link::Distance. A closer link must be better in both.
struct PciePath {
  double latency_seconds;
  double part_of_pcie;
};
constexpr PciePath kPciePaths[] = {{14e-6, 0.8}, {16e-6, 0.75}, {18e-6, 0.6},
                                   {20e-6, 0.5}, {22e-6, 0.45}, {26e-6, 0.35}};
// The direct path makes one trip across the bus with peer access, and two without.
constexpr double kPeerSeconds = 3e-6;
constexpr double kThroughRamSeconds = 5e-6;
constexpr double kNvLinkSeconds = 8e-6;
constexpr double kNvLinkBytesPerSecond = 13e9;
constexpr AllReduceSpeed kSharedMemory = {{3e-6}, {4e9}};
constexpr AllReduceSpeed kSharedGpu = {{300e-6}, {1e9}};

const Generation& GenerationOf(const v1::Gpu& gpu) {
  const int capability = gpu.compute_capability() > 0 ? gpu.compute_capability() : kUsualCapability;
  const auto* later =
      std::ranges::upper_bound(kGenerations, capability, {}, &Generation::compute_capability);
  return later == kGenerations ? *later : *(later - 1);
}

double UsualPcieBytesPerSecond(const v1::Gpu& gpu) {
  const int generation = gpu.pcie_generation() > 0 ? gpu.pcie_generation() : kUsualPcieGeneration;
  const int lanes = gpu.pcie_width() > 0 ? gpu.pcie_width() : kUsualPcieWidth;
  return std::ldexp(kPcie3LaneBytesPerSecond, generation - 3) * lanes;
}

// A card that was not measured is taken to be as fast as another of its model that was.
Rate GpuRate(const v1::Topology& topology, const v1::Rates& rates, const v1::Gpu& gpu,
             double (v1::GpuRates::*field)() const, double usual) {
  Rate rate{usual};
  for (const v1::GpuRates& measured : rates.gpus()) {
    const double value = (measured.*field)();
    const v1::Gpu* other = FindGpu(topology, measured.gpu());
    if (value == 0 || other == nullptr) continue;
    if (other == &gpu) return {value, true};
    if (other->name() == gpu.name() && other->pcie_width() == gpu.pcie_width()) rate = {value};
  }
  return rate;
}

double UsualRamBytesPerSecond(const v1::Topology& topology, int node) {
  const auto nodes = std::ranges::count_if(
      topology.nodes(), [](const v1::NumaNode& each) { return each.cpus_size() > 0; });
  return kNodeBytesPerSecond * (node >= 0 ? 1 : std::max(kUnboundPart * double(nodes), 1.0));
}

// The ranks of a node share its bandwidth as they share its cores.
Rate RamRate(const v1::Topology& topology, const v1::Rates& rates, const v1::Plan& placed,
             const v1::RankPlan& rank) {
  double node_cores = 0;
  for (const v1::RankPlan& other : placed.ranks()) {
    if (other.host() == rank.host() && other.numa_node() == rank.numa_node())
      node_cores += CoresOf(other);
  }
  const double part = CoresOf(rank) / node_cores;
  const auto node = std::ranges::find(rates.nodes(), rank.numa_node(), &v1::NodeRates::node);
  if (node != rates.nodes().end() && node->ram_bytes_per_second() > 0) {
    return {part * node->ram_bytes_per_second(), true};
  }
  // Few cores cannot draw all of it, but a GPU reads without them.
  const double usual = UsualRamBytesPerSecond(topology, rank.numa_node());
  return {part * (rank.gpu() >= 0 ? usual : std::min(usual, node_cores * kCoreBytesPerSecond))};
}

RankSpeed GpuSpeed(const v1::Topology& topology, const v1::Rates& rates, const v1::Gpu& gpu) {
  const Generation& generation = GenerationOf(gpu);
  const double peak = PeakVramBytesPerSecond(gpu);
  const auto rate = [&](auto field, double usual) {
    return GpuRate(topology, rates, gpu, field, usual);
  };
  // A generation's smaller cards lose arithmetic about as they lose bandwidth.
  const double size = std::min(peak / generation.peak_bytes_per_second, 1.0);
  return {.weight_bytes_per_second =
              rate(&v1::GpuRates::vram_bytes_per_second, kUsualPartOfPeak * peak),
          .operations_per_second = {size * generation.operations_per_second},
          .kernel_seconds = rate(&v1::GpuRates::kernel_seconds, kUsualGpuKernelSeconds),
          .round_trip_seconds = {generation.round_trip_seconds},
          .pcie_bytes_per_second =
              rate(&v1::GpuRates::pcie_bytes_per_second, UsualPcieBytesPerSecond(gpu))};
}

std::vector<int> Sorted(std::vector<int> gpus) {
  std::ranges::sort(gpus);
  return gpus;
}

std::vector<int> DevicesOf(const v1::ExchangeRates& exchange) {
  return Sorted({exchange.gpus().begin(), exchange.gpus().end()});
}

// The slowest pair sets the pace.
AllReduceSpeed UsualPairSpeed(const v1::Topology& topology, const std::vector<int>& devices) {
  if (devices.front() < 0) return kSharedMemory;
  if (std::ranges::adjacent_find(devices) != devices.end()) return kSharedGpu;
  GpuList gpus;
  double pcie = std::numeric_limits<double>::max();
  for (const int index : devices) {
    gpus.push_back(FindGpu(topology, index));
    pcie = std::min(pcie, UsualPcieBytesPerSecond(*gpus.back()));
  }
  const std::vector<Link> links = LinksAmong(topology, gpus);
  const Link link = std::ranges::min(links, {}, &Link::Merit);
  if (link.nvlinks > 0) {
    return {{kNvLinkSeconds},
            {std::max(link.nvlinks * kNvLinkBytesPerSecond, kPciePaths[0].part_of_pcie * pcie)},
            {kPeerSeconds}};
  }
  // Without peer access, data goes through RAM however close the cards are.
  constexpr int kHostBridge = 2;
  const bool goes_through_ram = std::ranges::any_of(links, &Link::lacks_peer_access);
  const PciePath& speed = kPciePaths[std::max(link.Distance(), goes_through_ram ? kHostBridge : 0)];
  return {{speed.latency_seconds},
          {speed.part_of_pcie * pcie},
          {goes_through_ram ? kThroughRamSeconds : kPeerSeconds}};
}

// In a ring, each further rank adds two hops, and each link carries 2 (n - 1) / n of the bytes.
AllReduceSpeed Resized(const AllReduceSpeed& speed, double from_ranks, double to_ranks) {
  constexpr double kStartInRanks = 1;  // What launching it costs, beside its hops.
  const auto load = [](double ranks) { return (ranks - 1) / ranks; };
  const double hops = (to_ranks + kStartInRanks) / (from_ranks + kStartInRanks);
  return {{speed.latency_seconds.value * hops},
          {speed.bytes_per_second.value * load(from_ranks) / load(to_ranks)},
          {speed.direct_seconds.value * hops}};
}

}  // namespace

double PeakVramBytesPerSecond(const v1::Gpu& gpu) {
  const double peak = gpu.peak_vram_bytes_per_second();
  return peak > 0 ? peak : GenerationOf(gpu).peak_bytes_per_second;
}

std::vector<RankSpeed> RankSpeeds(const v1::Topology& all_topologies, const v1::Rates& all_rates,
                                  const v1::Plan& placed) {
  std::vector<RankSpeed> speeds;
  for (const v1::RankPlan& rank : placed.ranks()) {
    const v1::Topology& topology = OfHost(all_topologies, rank.host());
    const v1::Rates& rates = OfHost(all_rates, rank.host());
    const Rate ram = RamRate(topology, rates, placed, rank);
    const v1::Gpu* gpu = FindGpu(topology, rank.gpu());
    RankSpeed& speed = speeds.emplace_back(
        gpu != nullptr
            ? GpuSpeed(topology, rates, *gpu)
            : RankSpeed{.weight_bytes_per_second = ram,
                        .operations_per_second = {CoresOf(rank) * kCoreOperationsPerSecond},
                        .kernel_seconds = {kCpuKernelSeconds},
                        .round_trip_seconds = {kCpuRoundTripSeconds}});
    speed.ram_bytes_per_second = ram;
    speed.cores_bytes_per_second = {std::min(CoresOf(rank) * kCoreBytesPerSecond, ram.value)};
    if (gpu == nullptr) speed.pcie_bytes_per_second = ram;
  }
  return speeds;
}

AllReduceSpeed SpeedOfAllReduce(const v1::Topology& topology, const v1::Rates& rates,
                                const v1::Plan& placed) {
  const std::vector<int> devices = Sorted(GpuIndices(placed));
  if (devices.size() == 1) return {};
  AllReduceSpeed speed = Resized(UsualPairSpeed(topology, devices), 2, placed.ranks_size());
  for (const v1::ExchangeRates& exchange : rates.exchanges()) {
    const std::vector<int> measured = DevicesOf(exchange);
    if (exchange.bytes_per_second() == 0 || measured.size() < 2) continue;
    const AllReduceSpeed theirs = {{exchange.latency_seconds(), true},
                                   {exchange.bytes_per_second(), true},
                                   {exchange.direct_latency_seconds(), true}};
    if (measured == devices) return theirs;
    if (!std::ranges::includes(devices, measured)) continue;
    // More ranks cannot do better than the few among them that were measured.
    const auto [latency, bandwidth, direct] =
        Resized(theirs, exchange.gpus_size(), placed.ranks_size());
    speed.latency_seconds.value = std::max(speed.latency_seconds.value, latency.value);
    speed.bytes_per_second.value = std::min(speed.bytes_per_second.value, bandwidth.value);
    speed.direct_seconds.value =
        direct.value > 0 ? std::max(speed.direct_seconds.value, direct.value) : 0;
  }
  return speed;
}

const v1::ExchangeRates* FindExchange(const v1::Rates& rates, const v1::Plan& placed) {
  const auto found = std::ranges::find(rates.exchanges(), Sorted(GpuIndices(placed)), DevicesOf);
  return found == rates.exchanges().end() ? nullptr : &*found;
}

bool NeedsP2pOff(const v1::Rates& rates, const v1::Plan& placed) {
  const v1::ExchangeRates* exchange = FindExchange(rates, PlacementOnHost(placed, 0));
  return exchange != nullptr && exchange->needs_p2p_off();
}

}  // namespace yoke

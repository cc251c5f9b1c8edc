#include "coordinator/topology/report_bounds.h"

#include <set>
#include <string>

#include "common/files/errors.h"

namespace yoke {
namespace {

constexpr double kMostGpus = 64;
constexpr double kMostId = 8191;  // Of a GPU, a node or a CPU.
constexpr double kMostBytes = 0x1p52;
constexpr double kLeastRate = 1e3;
constexpr double kMostRate = 1e15;
constexpr double kMostSeconds = 1e3;

// Keeps the first failure.
class Bounds {
 public:
  void Within(const char* field, double value, double least, double most) {
    if (value >= least && value <= most) return;
    status_.Update(Invalid("%s is %g, but must be from %g to %g", field, value, least, most));
  }

  void Bytes(const char* field, int64_t value) {
    Within(field, static_cast<double>(value), 0, kMostBytes);
  }

  // 0 stands for unknown.
  void Rate(const char* field, double value) {
    if (value != 0) Within(field, value, kLeastRate, kMostRate);
  }

  void Id(const char* field, int value, int least) {
    Within(field, value, least, kMostId);
    if (seen_.emplace(field, value).second) return;
    status_.Update(Invalid("%s is %d twice", field, value));
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
  std::set<std::pair<std::string, int>> seen_;
};

void CheckGpu(const v1::Gpu& gpu, Bounds& bounds) {
  bounds.Id("a GPU's index", gpu.index(), 0);
  bounds.Within("a GPU's numa_node", gpu.numa_node(), -1, kMostId);
  bounds.Bytes("a GPU's total_bytes", gpu.total_bytes());
  bounds.Bytes("a GPU's free_bytes", gpu.free_bytes());
  bounds.Within("a GPU's pcie_generation", gpu.pcie_generation(), 0, 10);
  bounds.Within("a GPU's pcie_width", gpu.pcie_width(), 0, 64);
  bounds.Rate("a GPU's peak_vram_bytes_per_second", gpu.peak_vram_bytes_per_second());
}

void CheckTopology(const v1::Topology& topology, Bounds& bounds) {
  bounds.Within("the number of GPUs", topology.gpus_size() + topology.hidden_gpus_size(), 0,
                kMostGpus);
  bounds.Within("the number of links", topology.links_size(), 0, kMostGpus * kMostGpus);
  for (const v1::Gpu& gpu : topology.gpus()) CheckGpu(gpu, bounds);
  for (const v1::Gpu& gpu : topology.hidden_gpus()) CheckGpu(gpu, bounds);
  for (const v1::GpuLink& link : topology.links()) {
    bounds.Within("a link's first GPU", link.first(), 0, link.second() - 1.0);
    bounds.Within("a link's path", link.path(), v1::PciePath_MIN, v1::PciePath_MAX);
    bounds.Within("a link's number of NVLinks", link.nvlinks(), 0, 256);
  }
  for (const v1::NumaNode& node : topology.nodes()) {
    bounds.Id("a NUMA node's id", node.id(), -1);
    bounds.Bytes("a NUMA node's free_bytes", node.free_bytes());
    for (const int cpu : node.cpus()) bounds.Id("a CPU's number", cpu, 0);
  }
  bounds.Bytes("free_ram_bytes", topology.free_ram_bytes());
  bounds.Within("cpu_quota", topology.cpu_quota(), 0, kMostBytes);
}

void CheckRates(const v1::Rates& rates, Bounds& bounds) {
  for (const v1::GpuRates& gpu : rates.gpus()) {
    bounds.Rate("vram_bytes_per_second", gpu.vram_bytes_per_second());
    bounds.Rate("pcie_bytes_per_second", gpu.pcie_bytes_per_second());
    bounds.Within("kernel_seconds", gpu.kernel_seconds(), 0, kMostSeconds);
  }
  for (const v1::NodeRates& node : rates.nodes()) {
    bounds.Rate("ram_bytes_per_second", node.ram_bytes_per_second());
  }
  for (const v1::ExchangeRates& exchange : rates.exchanges()) {
    bounds.Within("the number of an exchange's GPUs", exchange.gpus_size(), 0, kMostGpus);
    bounds.Within("latency_seconds", exchange.latency_seconds(), 0, kMostSeconds);
    bounds.Within("direct_latency_seconds", exchange.direct_latency_seconds(), 0, kMostSeconds);
    bounds.Rate("bytes_per_second", exchange.bytes_per_second());
    for (const auto& [gpu, bytes] : exchange.free_vram_bytes()) {
      bounds.Bytes("free_vram_bytes", bytes);
    }
  }
}

}  // namespace

absl::Status CheckBounds(const v1::MachineReport& report) {
  Bounds bounds;
  CheckTopology(report.topology(), bounds);
  CheckRates(report.rates(), bounds);
  return bounds.status();
}

}  // namespace yoke

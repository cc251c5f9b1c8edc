#include "coordinator/doctor/checks.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "coordinator/plan/placement.h"
#include "coordinator/plan/pools.h"
#include "coordinator/topology/system_files.h"

namespace yoke {
namespace {

constexpr int kAmpleLanes = 8;
constexpr int64_t kAmpleSharedMib = 256;

void CheckGpu(const v1::Gpu& gpu, v1::MachineReport& report) {
  const std::string subject = absl::StrCat("GPU ", gpu.index());
  const auto warn = [&](const std::string& finding, const std::string& remedy) {
    AddCheck(report, v1::VERDICT_WARNING, subject, finding, remedy);
  };
  if (gpu.free_bytes() <= LeastUsefulVramBytes()) {
    warn(absl::StrFormat("only %d MiB of VRAM are free", gpu.free_bytes() / kMib),
         "stop the programs that nvidia-smi shows on it");
  }
  if (gpu.pcie_width() > 0 && gpu.pcie_width() < kAmpleLanes) {
    warn(absl::StrFormat("its PCIe link is only x%d", gpu.pcie_width()),
         "move it to a wider slot, or check its riser");
  }
  const auto& nodes = report.topology().nodes();
  if (nodes.size() < 2) return;
  const auto node = std::ranges::find(nodes, gpu.numa_node(), &v1::NumaNode::id);
  if (gpu.numa_node() < 0) {
    warn("its NUMA node is unknown, so its worker may run far from it",
         "update the firmware, or write the node into /sys/bus/pci/devices/" + gpu.pci_address() +
             "/numa_node");
  } else if (node == nodes.end() || node->cpus().empty()) {
    warn(absl::StrFormat("this process may use no core of its NUMA node, %d", gpu.numa_node()),
         "widen the cpuset (AllowedCPUs=, --cpuset-cpus) or the taskset");
  }
}

}  // namespace

void AddCheck(v1::MachineReport& report, v1::Verdict verdict, const std::string& subject,
              const std::string& finding, const std::string& remedy) {
  v1::Check& check = *report.add_checks();
  check.set_subject(subject);
  check.set_verdict(verdict);
  check.set_finding(finding);
  check.set_remedy(remedy);
}

void CheckGpus(v1::MachineReport& report) {
  const v1::Topology& topology = report.topology();
  const bool has_none = topology.gpus().empty();
  for (const std::string& problem : topology.gpu_problems()) {
    AddCheck(report, has_none ? v1::VERDICT_FAILED : v1::VERDICT_WARNING, "GPUs", problem,
             has_none ? "mend that, or run on the CPU with --devices cpu" : "");
  }
  if (has_none && topology.gpu_problems().empty()) {
    AddCheck(report, v1::VERDICT_OK, "GPUs", "there is none, so ranks run on the CPU");
  }
  for (const v1::Gpu& gpu : topology.gpus()) CheckGpu(gpu, report);
}

void CheckNuma(const std::filesystem::path& root, v1::MachineReport& report) {
  const auto& nodes = report.topology().nodes();
  if (nodes.size() < 2) return;
  for (const v1::NumaNode& node : nodes) {
    if (node.id() < 0 || node.cpus().empty() || node.free_bytes() > 0) continue;
    AddCheck(report, v1::VERDICT_WARNING, absl::StrCat("NUMA node ", node.id()),
             "it has cores, but no memory that this process may use",
             "widen the cpuset (AllowedMemoryNodes=, --cpuset-mems), or fill its memory slots");
  }
  if (const std::string& policy = report.topology().memory_policy(); !policy.empty()) {
    AddCheck(report, v1::VERDICT_WARNING, "NUMA policy",
             absl::StrCat("all memory that Yoke does not bind itself follows ", policy),
             "remove NUMAPolicy= from the unit, or numactl from the command");
  }
  if (IsNumaBalancing(root)) {
    AddCheck(report, v1::VERDICT_WARNING, "NUMA balancing",
             "the kernel moves pages that are not bound, which stalls the threads that read them",
             "sysctl kernel.numa_balancing=0");
  }
}

void CheckLimits(const std::filesystem::path& root, v1::MachineReport& report) {
  const v1::Topology& topology = report.topology();
  if (const int cores = CountCores(topology); UsableCores(topology) < cores) {
    AddCheck(report, v1::VERDICT_WARNING, "CPU quota",
             absl::StrFormat("a cgroup allows the time of %d of the %d cores", topology.cpu_quota(),
                             cores),
             "raise the quota (CPUQuota=, --cpus)");
  }
  if (topology.gpus_size() < 2) return;
  std::error_code error;
  const std::filesystem::space_info shared = std::filesystem::space(root / "dev/shm", error);
  const int64_t mib = error ? 0 : static_cast<int64_t>(shared.available / kMib);
  const bool is_ample = mib >= kAmpleSharedMib;
  AddCheck(report, is_ample ? v1::VERDICT_OK : v1::VERDICT_WARNING, "/dev/shm",
           absl::StrFormat("%d MiB are free for NCCL's buffers", mib),
           is_ample ? "" : "enlarge it (for Docker, --shm-size=1g)");
}

}  // namespace yoke

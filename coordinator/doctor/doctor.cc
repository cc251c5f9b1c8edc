#include "coordinator/doctor/doctor.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "coordinator/doctor/checks.h"
#include "coordinator/plan/describe.h"
#include "coordinator/plan/gpu_sets.h"
#include "coordinator/plan/options.h"
#include "coordinator/plan/placement.h"
#include "coordinator/supervisor/probe.h"
#include "coordinator/topology/drawing.h"
#include "coordinator/topology/topology_file.h"

namespace yoke {
namespace {

std::string NameOf(const v1::Plan& placed) {
  const bool is_single = placed.ranks_size() == 1;
  if (placed.ranks(0).gpu() < 0) {
    return is_single ? "CPU" : absl::StrCat(placed.ranks_size(), " CPU ranks");
  }
  return absl::StrCat(is_single ? "GPU " : "GPUs ", absl::StrJoin(GpuIndices(placed), ","));
}

std::string DescribeRates(const v1::Rates& rates) {
  if (!rates.exchanges().empty()) {
    const v1::ExchangeRates& sums = rates.exchanges(0);
    const double direct = sums.direct_latency_seconds();
    return absl::StrFormat("exchanges give right values; measured %s a sum%s, and %s",
                           FormatSeconds(sums.latency_seconds()),
                           direct > 0 ? " by NCCL, " + FormatSeconds(direct) + " directly" : "",
                           FormatRate(sums.bytes_per_second()));
  }
  std::string text = "measured ";
  for (const v1::GpuRates& gpu : rates.gpus()) {
    absl::StrAppendFormat(&text, "VRAM at %s, PCIe at %s, ",
                          FormatRate(gpu.vram_bytes_per_second()),
                          FormatRate(gpu.pcie_bytes_per_second()));
  }
  return text + "RAM at " + FormatRate(rates.nodes(0).ram_bytes_per_second());
}

// A card's rates stay those of its run alone. A node's are those of the run with the most cores.
void MergeRates(const v1::Rates& more, v1::Rates& all) {
  for (const v1::GpuRates& gpu : more.gpus()) {
    if (std::ranges::count(all.gpus(), gpu.gpu(), &v1::GpuRates::gpu) == 0) *all.add_gpus() = gpu;
  }
  for (const v1::NodeRates& node : more.nodes()) {
    const auto known = std::ranges::find(*all.mutable_nodes(), node.node(), &v1::NodeRates::node);
    *(known == all.mutable_nodes()->end() ? all.add_nodes() : &*known) = node;
  }
  all.mutable_exchanges()->MergeFrom(more.exchanges());
}

class Examiner {
 public:
  Examiner(v1::MachineReport& report, const WorkerOptions& workers,
           const std::function<bool()>& cancelled)
      : report_(report), topology_(report.topology()), workers_(workers), cancelled_(cancelled) {}

  void TryCpus() {
    if (UsableCores(topology_) == 0) return;
    if (Try(PlaceCpuRanks(topology_, 1)) && UsableCores(topology_) > 1) {
      Try(PlaceCpuRanks(topology_, 2));
    }
  }

  void TryGpus(const GpuList& gpus) { Try(PlaceGpuRanks(topology_, gpus)); }

  // From one card to all, so that a failure names as few as it can.
  void TryEveryGpu() {
    GpuList working;
    for (const v1::Gpu* gpu : ChooseGpus(topology_).usable) {
      if (Try(PlaceGpuRanks(topology_, {gpu})) && working.size() < kMaxRanks) {
        working.push_back(gpu);
      }
    }
    if (working.size() > 2) {
      TryGpus(std::ranges::max(GpuSets(topology_, working, 2), {}, [&](const GpuList& pair) {
        return LinkBetween(topology_, *pair[0], *pair[1]).Merit();
      }));
    }
    if (working.size() > 1) TryGpus(working);
  }

 private:
  bool Try(const v1::Plan& placed) {
    const std::string subject = NameOf(placed);
    const absl::StatusOr<ProbeReport> probe = ProbeRanks(placed, workers_, cancelled_);
    if (!probe.ok()) {
      AddCheck(report_, v1::VERDICT_FAILED, subject, std::string(probe.status().message()));
      return false;
    }
    for (const std::string& warning : probe->warnings) {
      if (std::ranges::count(report_.checks(), warning, &v1::Check::finding) > 0) continue;
      AddCheck(report_, v1::VERDICT_WARNING, subject, warning);
    }
    AddCheck(report_, v1::VERDICT_OK, subject, DescribeRates(probe->rates));
    MergeRates(probe->rates, *report_.mutable_rates());
    return true;
  }

  v1::MachineReport& report_;
  const v1::Topology& topology_;
  const WorkerOptions& workers_;
  const std::function<bool()>& cancelled_;
};

}  // namespace

absl::StatusOr<v1::MachineReport> ExamineMachine(const v1::Topology& topology,
                                                 const std::string& devices,
                                                 const WorkerOptions& workers,
                                                 const std::function<bool()>& cancelled) {
  v1::MachineReport report;
  report.set_version(kMachineReportVersion);
  *report.mutable_topology() = topology;
  if (devices != "cpu") CheckGpus(report);
  CheckNuma("/", report);
  CheckLimits("/", report);

  Examiner examiner(report, workers, cancelled);
  if (devices == "cpu" || (devices.empty() && topology.gpus().empty())) {
    examiner.TryCpus();
  } else if (devices.empty()) {
    examiner.TryEveryGpu();
  } else {
    ASSIGN_OR_RETURN(const GpuList gpus, FindGpus(report.topology(), devices));
    examiner.TryGpus(gpus);
  }
  if (cancelled && cancelled()) return absl::CancelledError("the tests were stopped");
  return report;
}

std::string DescribeReport(const v1::MachineReport& report) {
  std::string text = DrawMachine(report.topology()) + "\nChecks\n";
  for (const v1::Check& check : report.checks()) {
    const char* verdict = check.verdict() == v1::VERDICT_OK        ? "ok"
                          : check.verdict() == v1::VERDICT_WARNING ? "warning"
                                                                   : "FAILED";
    absl::StrAppendFormat(&text, "  %-8s %s: %s\n", verdict, check.subject(), check.finding());
    if (!check.remedy().empty())
      absl::StrAppendFormat(&text, "%11s%s\n", "", "-> " + check.remedy());
  }
  return text;
}

}  // namespace yoke

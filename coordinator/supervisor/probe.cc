#include "coordinator/supervisor/probe.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <utility>

#include "absl/functional/function_ref.h"
#include "common/base/blocking_queue.h"
#include "common/model/host_ranks.h"
#include "coordinator/supervisor/launch.h"
#include "coordinator/supervisor/supervisor.h"

namespace yoke {
namespace {

constexpr std::chrono::milliseconds kCancelCheckInterval{20};

// The ranks of a node read at the same time, so their rates add up.
void AddRank(const v1::Rates& rank, v1::Rates& all) {
  for (const v1::GpuRates& gpu : rank.gpus()) {
    if (std::ranges::count(all.gpus(), gpu.gpu(), &v1::GpuRates::gpu) == 0) *all.add_gpus() = gpu;
  }
  for (const v1::NodeRates& part : rank.nodes()) {
    const auto node = std::ranges::find(*all.mutable_nodes(), part.node(), &v1::NodeRates::node);
    if (node == all.mutable_nodes()->end()) {
      *all.add_nodes() = part;
    } else {
      node->set_ram_bytes_per_second(node->ram_bytes_per_second() + part.ram_bytes_per_second());
    }
  }
  for (const v1::ExchangeRates& sums : rank.exchanges()) {
    if (all.exchanges().empty()) *all.add_exchanges() = sums;
    all.mutable_exchanges(0)->mutable_free_vram_bytes()->insert(sums.free_vram_bytes().begin(),
                                                                sums.free_vram_bytes().end());
  }
}

double ProcessCpuSeconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

bool CoordinatorPreemptsRanks(const v1::Plan& placed) {
  return placed.ranks(0).gpu() < 0 && CpusWithoutRanks(PlacementOnHost(placed, 0)).empty();
}

// Rehearses steps, for whose reports `await_report` waits. Unlike the wall clock, CPU time does not
// depend on how the ranks' work and the machine's load happen to fall.
absl::Status MeasureControl(Supervisor& supervisor, absl::FunctionRef<absl::Status()> await_report,
                            v1::Rates& rates) {
  std::array<double, 31> seconds{};
  for (double& each : seconds) {
    const double start = ProcessCpuSeconds();
    supervisor.Send({});
    RETURN_IF_ERROR(await_report());
    each = ProcessCpuSeconds() - start;
  }
  std::ranges::sort(seconds);
  rates.set_control_seconds(seconds[seconds.size() / 2]);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ProbeReport> ProbeRanks(const v1::Plan& placed, const WorkerOptions& options,
                                       const std::function<bool()>& cancelled,
                                       const std::function<void(const std::string&)>& on_absence) {
  ProbeReport report;
  BlockingQueue<absl::Status> events;
  Supervisor supervisor(
      /*model_path=*/"", placed, options,
      {.warning = [&](std::string text) { report.warnings.push_back(std::move(text)); },
       .ready = [&] { events.Push(absl::OkStatus()); },
       .report = [&](const internal::StepReport& /*empty*/) { events.Push(absl::OkStatus()); },
       .failure = [&](absl::Status failure) { events.Push(std::move(failure)); }});
  const auto await_event = [&] {
    std::optional<absl::Status> event;
    while (!(event = events.PopWithin(kCancelCheckInterval))) {
      if (cancelled && cancelled()) return absl::CancelledError("the hardware's test was stopped");
      if (on_absence) on_absence(DescribeAbsentHosts(supervisor.ranks()));
    }
    return *event;
  };
  absl::Status outcome = await_event();
  if (outcome.ok() && options.hosts && CoordinatorPreemptsRanks(placed)) {
    outcome = MeasureControl(supervisor, await_event, report.rates);
  }
  supervisor.Stop();
  if (!outcome.ok() && !absl::IsCancelled(outcome) && supervisor.failed_by_absence()) {
    return ProbeRanks(placed, options, cancelled, on_absence);
  }
  RETURN_IF_ERROR(outcome);
  for (int rank = 0; const v1::Rates& measured : supervisor.rates()) {
    const int host = placed.ranks(rank++).host();
    if (host > report.rates.joined_hosts_size()) report.rates.add_joined_hosts();
    AddRank(measured, host == 0 ? report.rates : *report.rates.mutable_joined_hosts(host - 1));
    report.rates.mutable_network()->MergeFrom(measured.network());
  }
  report.workarounds = supervisor.workarounds();
  for (v1::ExchangeRates& sums : *report.rates.mutable_exchanges()) {
    sums.set_needs_p2p_off(report.workarounds.p2p_off);
  }
  return report;
}

}  // namespace yoke

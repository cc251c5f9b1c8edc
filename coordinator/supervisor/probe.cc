#include "coordinator/supervisor/probe.h"

#include <algorithm>
#include <utility>

#include "common/base/blocking_queue.h"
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

}  // namespace

absl::StatusOr<ProbeReport> ProbeRanks(const v1::Plan& placed, const WorkerOptions& options,
                                       const std::function<bool()>& cancelled) {
  ProbeReport report;
  BlockingQueue<absl::Status> outcomes;
  Supervisor supervisor(
      /*model_path=*/"", placed, options,
      {.warning = [&](std::string text) { report.warnings.push_back(std::move(text)); },
       .ready = [&] { outcomes.Push(absl::OkStatus()); },
       .report = [](const internal::StepReport& /*none*/) {},
       .failure = [&](absl::Status failure) { outcomes.Push(std::move(failure)); }});
  std::optional<absl::Status> outcome;
  while (!(outcome = outcomes.PopWithin(kCancelCheckInterval))) {
    if (cancelled && cancelled()) return absl::CancelledError("the hardware's test was stopped");
  }
  supervisor.Stop();
  RETURN_IF_ERROR(*outcome);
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

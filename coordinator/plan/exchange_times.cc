#include "coordinator/plan/exchange_times.h"

#include <algorithm>

#include "common/program/exchange_limits.h"
#include "coordinator/plan/hosts.h"
#include "coordinator/plan/placement.h"

namespace yoke {
namespace {

using Kind = Exchange::Kind;

// Of an all-reduce's latency, what an exchange that goes only one way takes.
constexpr double kOneWayPart = 0.6;

constexpr NetworkSpeed kGigabitEthernet = {{150e-6}, {117e6}};

}  // namespace

ExchangeTimes::ExchangeTimes(const PlanInputs& inputs, const v1::Plan& placed)
    : rates_(inputs.rates), hosts_(RanksOfHosts(placed)), on_gpus_(OnGpus(placed)) {
  for (int host = 0; host < CountHosts(placed); ++host) {
    within_.push_back(SpeedOfAllReduce(OfHost(inputs.topology, host), OfHost(inputs.rates, host),
                                       PlacementOnHost(placed, host)));
    if (inputs.options.exchange == "nccl" ||
        !MayExchangeDirectly(hosts_[host].size(), inputs.options.exact)) {
      within_.back().direct_seconds = {};
    }
  }
}

double ExchangeTimes::Bytes(const op::Collective& collective, double rows) const {
  const Exchange& exchange = collective.exchange;
  const double floats = rows * collective.rows.width;
  const int ranks = exchange.has_groups() ? exchange.sources.size() : hosts_.back().end;
  const bool is_packed = on_gpus_ && collective.IsOfOutput() &&
                         exchange.sources == exchange.targets &&
                         PacksTerms(ranks, static_cast<int64_t>(floats));
  // Of two ranks' packed terms, each link carries half of what a ring of floats does.
  return sizeof(float) * floats * (is_packed ? ranks / 4.0 : 1);
}

double ExchangeTimes::Seconds(const Exchange& exchange, double bytes) const {
  if (exchange.kind == Kind::kNone) return 0;
  if (exchange.kind == Kind::kSend || exchange.has_groups()) {
    const int from = HostOf(exchange.sums() ? exchange.sources.begin : exchange.from);
    const int to = HostOf(exchange.spreads() ? exchange.targets.begin : exchange.to);
    if (from == to) return SecondsWithin(from, exchange.kind, bytes);
    return (exchange.sums() ? SecondsWithin(from, Kind::kReduce, bytes) : 0) +
           SecondsBetween(from, to, bytes) +
           (exchange.spreads() ? SecondsWithin(to, Kind::kBroadcast, bytes) : 0);
  }
  // As in a ring through the hosts, where an all-reduce goes round twice with a part each time.
  const auto hosts = static_cast<int>(hosts_.size());
  const bool is_all_reduce = exchange.kind == Kind::kAllReduce;
  double within = 0;
  double hop = 0;
  for (int host = 0; host < hosts; ++host) {
    within = std::max(within, SecondsWithin(host, exchange.kind, bytes));
    hop = std::max(hop,
                   SecondsBetween(host, (host + 1) % hosts, bytes / (is_all_reduce ? hosts : 1)));
  }
  return within + (is_all_reduce ? 2 : 1) * (hosts - 1) * hop;
}

NetworkSpeed ExchangeTimes::Between(int host, int other) const {
  if (rates_.network().empty()) return kGigabitEthernet;
  for (const v1::NetworkRates& link : rates_.network()) {
    if (link.first_host() == std::min(host, other) && link.second_host() == std::max(host, other)) {
      return {{link.latency_seconds(), true}, {link.bytes_per_second(), true}};
    }
  }
  const auto slowest =
      std::ranges::min_element(rates_.network(), {}, &v1::NetworkRates::bytes_per_second);
  return {{slowest->latency_seconds()}, {slowest->bytes_per_second()}};
}

int ExchangeTimes::HostOf(int rank) const {
  return static_cast<int>(std::ranges::upper_bound(hosts_, rank, {}, &Interval::end) -
                          hosts_.begin());
}

double ExchangeTimes::SecondsWithin(int host, Kind kind, double bytes) const {
  if (hosts_[host].size() == 1) return 0;
  const auto& [latency, bandwidth, direct] = within_[host];
  const bool is_direct = direct.value > 0 && kind != Kind::kSend && bytes <= kMostDirectBytes;
  const double by_nccl = (kind == Kind::kAllReduce ? 1 : kOneWayPart) * latency.value;
  return (is_direct ? direct.value : by_nccl) + bytes / bandwidth.value;
}

double ExchangeTimes::SecondsBetween(int host, int other, double bytes) const {
  const auto [latency, bandwidth] = Between(host, other);
  return latency.value + bytes / bandwidth.value;
}

}  // namespace yoke

#include "coordinator/plan/exchange_times.h"

#include <algorithm>

#include "coordinator/plan/hosts.h"

namespace yoke {
namespace {

using Kind = Exchange::Kind;

// Of an all-reduce's latency, what an exchange that goes only one way takes.
constexpr double kOneWayPart = 0.6;

constexpr NetworkSpeed kGigabitEthernet = {{150e-6}, {117e6}};

}  // namespace

ExchangeTimes::ExchangeTimes(const PlanInputs& inputs, const v1::Plan& placed)
    : rates_(inputs.rates), hosts_(RanksOfHosts(placed)) {
  for (int host = 0; host < CountHosts(placed); ++host) {
    within_.push_back(SpeedOfAllReduce(OfHost(inputs.topology, host), OfHost(inputs.rates, host),
                                       PlacementOnHost(placed, host)));
  }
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
  const auto& [latency, bandwidth] = within_[host];
  return (kind == Kind::kAllReduce ? 1 : kOneWayPart) * latency.value + bytes / bandwidth.value;
}

double ExchangeTimes::SecondsBetween(int host, int other, double bytes) const {
  const auto [latency, bandwidth] = Between(host, other);
  return latency.value + bytes / bandwidth.value;
}

}  // namespace yoke

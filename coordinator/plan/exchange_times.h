// How long exchanges take, within a host and over the network.
#pragma once

#include <vector>

#include "common/program/ops.h"
#include "coordinator/plan/inputs.h"
#include "coordinator/plan/speeds.h"

namespace yoke {

// A send from one host to another takes latency_seconds + bytes / bytes_per_second.
struct NetworkSpeed {
  Rate latency_seconds, bytes_per_second;
};

class ExchangeTimes {
 public:
  // Reads only where the ranks of `placed` sit. The rates of `inputs` must outlive this.
  ExchangeTimes(const PlanInputs& inputs, const v1::Plan& placed);

  // Of the exchange of floats that would load the links as much.
  double Bytes(const op::Collective& collective, double rows) const;

  // On the rank that waits longest.
  double Seconds(const Exchange& exchange, double bytes) const;

  const AllReduceSpeed& within(int host) const { return within_[host]; }
  // A link that was not measured is taken to be like the slowest that was, or else like Gigabit
  // Ethernet.
  NetworkSpeed Between(int host, int other) const;

 private:
  int HostOf(int rank) const;
  double SecondsWithin(int host, Exchange::Kind kind, double bytes) const;
  double SecondsBetween(int host, int other, double bytes) const;

  const v1::Rates& rates_;
  std::vector<Interval> hosts_;  // Each one's ranks.
  bool on_gpus_;
  std::vector<AllReduceSpeed> within_;
};

}  // namespace yoke

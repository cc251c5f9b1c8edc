// Plans for several hosts: where their ranks sit, and how to find a rank's own machine.
#pragma once

#include <optional>
#include <string>

#include "common/model/host_ranks.h"
#include "coordinator/plan/inputs.h"

namespace yoke {

// The part of a Topology or of Rates that describes one host.
template <typename Message>
const Message& OfHost(const Message& all, int host) {
  if (host == 0) return all;
  return host <= all.joined_hosts_size() ? all.joined_hosts(host - 1) : Message::default_instance();
}

bool RunsOnCpu(const v1::Topology& topology, const std::string& devices);

// The places of one host's ranks. Without `ranks`, it has one CPU rank, or a rank for each GPU that
// it can use. A list of `devices` counts for more than `ranks`.
absl::StatusOr<v1::Plan> PlaceOnHost(const v1::Topology& topology, const std::string& devices,
                                     std::optional<int> ranks, bool on_cpus);

// A plan with only `hosts` and the places of the ranks. --ranks is dealt evenly.
absl::StatusOr<v1::Plan> PlaceOnHosts(const PlanInputs& inputs);

// As in "host 1 (box2 at 10.0.0.2), ". Empty if the plan has one host.
std::string DescribeHostOf(const v1::Plan& plan, const v1::RankPlan& rank);

}  // namespace yoke

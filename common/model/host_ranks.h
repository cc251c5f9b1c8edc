// Which of a plan's ranks run on which host.
#pragma once

#include <algorithm>
#include <vector>

#include "common/program/tensor_view.h"
#include "proto/plan.pb.h"

namespace yoke {

inline int CountHosts(const v1::Plan& plan) { return std::max(plan.hosts_size(), 1); }

inline Interval RanksOfHost(const v1::Plan& plan, int host) {
  const auto ranks = std::ranges::equal_range(plan.ranks(), host, {}, &v1::RankPlan::host);
  return {static_cast<int>(ranks.begin() - plan.ranks().begin()),
          static_cast<int>(ranks.end() - plan.ranks().begin())};
}

inline std::vector<Interval> RanksOfHosts(const v1::Plan& plan) {
  std::vector<Interval> hosts(CountHosts(plan));
  for (int host = 0; host < CountHosts(plan); ++host) hosts[host] = RanksOfHost(plan, host);
  return hosts;
}

// A plan with nothing but the host's ranks, for code that looks at where they sit on one machine.
inline v1::Plan PlacementOnHost(const v1::Plan& plan, int host) {
  v1::Plan placed;
  for (const v1::RankPlan& rank : plan.ranks()) {
    if (rank.host() == host) *placed.add_ranks() = rank;
  }
  return placed;
}

}  // namespace yoke

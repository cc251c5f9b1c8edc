// How fast a plan's ranks and links are: as measured, or else as is usual for their kind.
#pragma once

#include <vector>

#include "coordinator/topology/links.h"
#include "proto/plan.pb.h"
#include "proto/rates.pb.h"

namespace yoke {

struct Rate {
  double value = 0;
  bool measured = false;
};

struct RankSpeed {
  Rate weight_bytes_per_second;  // From VRAM, or from RAM on a CPU rank.
  Rate operations_per_second;    // That a prompt's kernels sustain.
  Rate kernel_seconds;           // To start one.
  Rate round_trip_seconds;       // Of a read that the next one must wait for.
  // These matter only to a rank with an expert cache.
  Rate pcie_bytes_per_second;
  Rate ram_bytes_per_second;    // The rank's share of its node's.
  Rate cores_bytes_per_second;  // The weights that its cores can multiply.
};

// An all-reduce over all ranks takes latency_seconds + bytes / bytes_per_second.
struct AllReduceSpeed {
  Rate latency_seconds, bytes_per_second;
  Rate direct_seconds;  // The latency on the direct path, or 0 if that is not used.
};

// These two read only where the ranks of `placed` sit. The second is for those of one host.
std::vector<RankSpeed> RankSpeeds(const v1::Topology& all_topologies, const v1::Rates& all_rates,
                                  const v1::Plan& placed);
AllReduceSpeed SpeedOfAllReduce(const v1::Topology& topology, const v1::Rates& rates,
                                const v1::Plan& placed);

// What its memory's clock and width allow, or else what is usual in its generation.
double PeakVramBytesPerSecond(const v1::Gpu& gpu);

// What was measured among exactly the devices of `placed`, or null.
const v1::ExchangeRates* FindExchange(const v1::Rates& rates, const v1::Plan& placed);

// Whether the GPUs of `placed` were found to exchange data only without peer-to-peer access.
bool NeedsP2pOff(const v1::Rates& rates, const v1::Plan& placed);

}  // namespace yoke

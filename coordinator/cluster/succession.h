// Moves a running plan's ranks to a host that takes a vacant place, with whatever hardware it has.
#pragma once

#include "common/base/status.h"
#include "proto/cluster.pb.h"
#include "proto/plan.pb.h"

namespace yoke {

// Gives the ranks of `host` the offer's GPUs, cores and NUMA nodes. Their shards and sizes stay, so
// open requests can resume. Fails with FailedPrecondition if the offer has too few devices of the
// plan's kind, and with ResourceExhausted if they have too little memory free.
absl::StatusOr<v1::Plan> MoveRanksTo(const internal::Offer& offer, int host, v1::Plan plan);

}  // namespace yoke

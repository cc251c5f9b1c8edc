// Which NUMA node holds each rank's cold pools, and what else about NUMA a person should know.
#pragma once

#include "common/status.h"
#include "coordinator/plan/inputs.h"
#include "proto/plan.pb.h"

namespace yoke {

// Fails with InvalidArgument if --cold-node names a node that cannot be used.
absl::Status CheckColdNode(const PlanInputs& inputs);

// The machine for so many CPU ranks. A single one leaves the named cold node's cores alone, whereas
// several keep their cores, and so their shares.
v1::Topology WithoutColdCores(const PlanInputs& inputs, int ranks);

// Sets the `cold_node` of placed ranks, or notes why `auto` finds none. Fails with InvalidArgument
// if the named node is no rank's other node.
absl::Status ChooseColdNodes(const PlanInputs& inputs, v1::Plan& plan);

// Notes a blanket binding, and the kernel's balancing.
void NoteNumaSettings(const v1::Topology& topology, v1::Plan& plan);

}  // namespace yoke

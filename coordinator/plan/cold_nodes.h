// Which NUMA node holds each rank's cold pools, and what else about NUMA a person should know.
#pragma once

#include "absl/strings/string_view.h"
#include "common/base/status.h"
#include "coordinator/plan/inputs.h"
#include "proto/plan.pb.h"

namespace yoke {

// Fails with InvalidArgument if --cold-node names a node that cannot be used.
absl::Status CheckColdNode(const PlanInputs& inputs);

// The machine for so many CPU ranks. A single one leaves the named cold node's cores alone, whereas
// several keep their cores, and so their shares.
v1::Topology WithoutColdCores(const PlanInputs& inputs, int ranks);

// Whether the named cold node is no rank's other node.
bool AllRunOnColdNode(const PlanOptions& options, const v1::Plan& placed);

// Sets the `cold_node` of placed ranks, or notes why `auto` finds none. Fails with InvalidArgument
// if all run on the named node.
absl::Status ChooseColdNodes(const PlanInputs& inputs, v1::Plan& plan);

// Says why `auto` takes no node.
void NoteNoColdNode(absl::string_view reason, v1::Plan& plan);

// Notes a blanket binding, and the kernel's balancing.
void NoteNumaSettings(const v1::Topology& topology, v1::Plan& plan);

}  // namespace yoke

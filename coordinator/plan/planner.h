// Decides where a model runs. Library: yoke_plan.
#pragma once

#include "common/base/status.h"
#include "coordinator/plan/options.h"
#include "proto/plan.pb.h"
#include "proto/rates.pb.h"
#include "proto/topology.pb.h"

namespace yoke {

struct ModelSpec;

// A pure function. Fails with InvalidArgument for a bad option, with FailedPrecondition if the
// machine's cards are unusable, and with ResourceExhausted if the model does not fit; that message
// gives the bytes needed, the bytes free and an option that would make it fit.
absl::StatusOr<v1::Plan> MakePlan(const v1::Topology& topology, const ModelSpec& model,
                                  const PlanOptions& options, const v1::Rates& rates = {});

}  // namespace yoke

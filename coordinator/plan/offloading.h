// Sizes the expert tiers of a plan whose devices have no room for all of their experts.
#pragma once

#include "coordinator/plan/pools.h"

namespace yoke {

// Gives every rank empty tiers, with an expert cache if it is on a GPU or the options ask for one.
void AddTiers(const PlanOptions& options, v1::Plan& plan);

// For a trial with tiers that has its least sizes, and fits: gives the spare memory to the KV
// cache, the step, the expert cache and the host's expert store.
void GrowOffloadedPlan(const PlanInputs& inputs, Trial& trial);

// Lists the ways in which a sized plan can run a prompt, without their times, and gives each cache
// its first rates. Fails with InvalidArgument if the plan lacks the path that --prompt-path names.
absl::Status OfferPromptPaths(const PlanInputs& inputs, v1::Plan& plan);

}  // namespace yoke

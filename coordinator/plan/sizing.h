// Sizes the step, the KV cache and the swap space of a plan whose shards and context are fixed.
#pragma once

#include <vector>

#include "common/base/status.h"
#include "coordinator/plan/pools.h"

namespace yoke {

// A large prefill chunk gives each expert enough rows to fill tensor-core tiles. A CPU is limited
// by arithmetic long before that, and a larger chunk would only delay the other requests.
inline constexpr int kGpuChunkRows = 2048;
inline constexpr int kCpuChunkRows = 256;
inline constexpr int kFewestChunkRows = 64;

// What a plan must have room for, beside the weights that cannot be offloaded.
struct Demand {
  int context = 0;
  bool efficient_chunks = false;  // Or else the smallest.
  double kv_contexts = 1;
};

// Gives the trial the least sizes that meet `demand`, whether or not they fit.
void SetLeastSizes(const Demand& demand, Trial& trial);

// The tokens in a step, as near to `wanted` as the plan's context and `parallel` allow.
int LegalRows(const v1::Plan& plan, int wanted);

int EfficientRows(const v1::Plan& plan);

// Unless --ram-mib says how much RAM is Yoke's, CPU ranks leave half of the spare RAM to others.
inline int SpareMemoryParts(const PlanOptions& options, const v1::Plan& plan) {
  return OnGpus(plan) || options.ram_mib ? 1 : 2;
}

// For a trial without offloading, which fits: gives the spare memory to the step and then to the KV
// cache.
void GrowResidentPlan(const PlanInputs& inputs, Trial& trial);

// Gives a trial its swap space in RAM for idle conversations. Fails with ResourceExhausted.
absl::Status SizeSwapSpace(const PlanOptions& options, Trial& trial);

// Writes each rank's `memory` and `ram_share_bytes` for the trial's sizes.
void SetBudgets(Trial& trial);

// The pages of swap space that offloaded experts must leave room for.
int64_t ReservedSwapPages(const PlanOptions& options, const std::vector<RankFootprint>& ranks,
                          int context);

}  // namespace yoke

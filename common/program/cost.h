// What an op reads and computes, on any device. The planner turns that into time.
#pragma once

#include "absl/functional/function_ref.h"
#include "common/base/op_limits.h"
#include "common/program/ops.h"

namespace yoke {

// Consecutive tokens of one sequence.
struct Workload {
  double rows = 1;
  double position = 0;  // Of the first.
  KvType kv_type = KvType::kF16;
  // How many standard deviations more than its mean share of the routed rows the rank gets.
  double routing_excess = 0;
};

// One kernel launch. Kinds differ in how well they use a device.
struct KernelCost {
  enum class Kind : uint8_t { kGemm, kGroupedGemm, kAttention, kRowwise, kEmbedding, kSampling };

  Kind kind;
  double bytes = 0;
  double flops = 0;
};

// A collective has none: its time depends on the links.
void ForEachKernel(const Op& op, const Workload& workload,
                   absl::FunctionRef<void(KernelCost)> visit);

// The expected routing to the experts that a rank computes.
struct ExpertDemand {
  double pairs = 0;    // Of a row and one of its experts.
  double experts = 0;  // Distinct ones.
};

ExpertDemand DemandOn(const op::Experts& experts, const Workload& workload);

}  // namespace yoke

#include "coordinator/plan/op_times.h"

#include <algorithm>

namespace yoke {
namespace {

// A decode kernel is too short to fill a large card, so beside its bytes it costs a chain of reads
// that each wait for the last. These were fitted to the kernels' times on Hopper.
struct Efficiency {
  double round_trips;
  double part_of_bandwidth;
};

Efficiency EfficiencyOf(KernelCost::Kind kind) {
  switch (kind) {
    case KernelCost::Kind::kAttention:
      return {7, 0.7};
    case KernelCost::Kind::kGroupedGemm:
      return {6.5, 0.7};
    case KernelCost::Kind::kEmbedding:
      return {60, 1};  // With all else that starts a step.
    case KernelCost::Kind::kSampling:
      return {35, 1};
    case KernelCost::Kind::kGemm:
    case KernelCost::Kind::kRowwise:
      break;
  }
  return {3, 1};
}

double KernelSeconds(const RankSpeed& speed, Efficiency kind, double bytes, double flops) {
  return speed.kernel_seconds.value + kind.round_trips * speed.round_trip_seconds.value +
         std::max(bytes / (kind.part_of_bandwidth * speed.weight_bytes_per_second.value),
                  flops / speed.operations_per_second.value);
}

}  // namespace

OpTimes::OpTimes(const ModelSpec& model, const v1::Plan& plan, int rank, const RankSpeed& speed,
                 const ExchangeTimes& exchanges)
    : rank_(plan.ranks(rank)),
      speed_(speed),
      exchanges_(exchanges),
      layout_(*LayOutRank(model, plan, rank)),
      cache_(rank_.tiers().has_cache() ? LayOutCache(layout_, plan) : CacheLayout()) {}

const Program& OpTimes::Forward(v1::PromptPath path) const {
  return path == v1::PROMPT_PATH_SHARED && layout_.shared_forward ? *layout_.shared_forward
                                                                  : layout_.forward;
}

OpTimes::Cost OpTimes::Kernels(std::span<const Op> ops, const Workload& workload) const {
  Cost cost;
  for (const Op& op : ops) {
    ForEachKernel(op, workload, [&](KernelCost kernel) {
      cost.bytes += kernel.bytes;
      cost.seconds += KernelSeconds(speed_, EfficiencyOf(kernel.kind), kernel.bytes, kernel.flops);
    });
  }
  return cost;
}

OpTimes::Cost OpTimes::Segment(const Program& program, size_t segment, Chunk chunk,
                               double routing_excess, std::vector<Cost>* each) const {
  const Workload workload = {chunk.rows, chunk.position, layout_.kv_type, routing_excess};
  Cost total;
  for (const Op& op : program.OpsOf(segment)) {
    Cost cost = Kernels({&op, 1}, workload);
    if (const auto* collective = std::get_if<op::Collective>(&op);
        collective != nullptr && !collective->is_for_unlike_devices) {
      cost.bytes = exchanges_.Bytes(*collective, chunk.rows);
      cost.exchange_seconds = exchanges_.Seconds(collective->exchange, cost.bytes);
    }
    if (const auto* experts = std::get_if<op::Experts>(&op); experts && experts->table.empty()) {
      // The rest of the layer hides some of the time that fetching takes.
      const double layer = Kernels(program.OpsOf(segment - 1, segment + 1), workload).seconds;
      const auto [pairs, distinct] = DemandOn(*experts, workload);
      const LayerDemand demand = {
          chunk.path, static_cast<int>(chunk.rows), chunk.position, distinct,
          pairs,      layer - cost.seconds,         cost.seconds};
      cost.seconds += OffloadSeconds(rank_, layout_, cache_, speed_, experts->layer, demand);
    }
    total = {total.bytes + cost.bytes, total.seconds + cost.seconds,
             total.exchange_seconds + cost.exchange_seconds};
    if (each != nullptr) each->push_back(cost);
  }
  return total;
}

}  // namespace yoke

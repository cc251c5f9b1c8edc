// How long a rank's ops take on its device.
#pragma once

#include <span>
#include <vector>

#include "common/model/rank_layout.h"
#include "common/program/cost.h"
#include "coordinator/plan/exchange_times.h"
#include "coordinator/plan/tier_costs.h"

namespace yoke {

// Consecutive tokens of one sequence.
struct Chunk {
  double rows = 1;
  double position = 0;
  v1::PromptPath path = v1::PROMPT_PATH_CPU;
};

class OpTimes {
 public:
  // `plan` and `exchanges` must outlive this.
  OpTimes(const ModelSpec& model, const v1::Plan& plan, int rank, const RankSpeed& speed,
          const ExchangeTimes& exchanges);

  const RankLayout& layout() const { return layout_; }
  const Program& Forward(v1::PromptPath path) const;

  struct Cost {
    double bytes = 0;  // That the op reads, or sends.
    double seconds = 0;
    double exchange_seconds = 0;
  };

  // Of one segment of `program`. See Workload for `routing_excess`. If `each` is given, it gets the
  // cost of each op.
  Cost Segment(const Program& program, size_t segment, Chunk chunk, double routing_excess = 0,
               std::vector<Cost>* each = nullptr) const;

 private:
  Cost Kernels(std::span<const Op> ops, const Workload& workload) const;

  const v1::RankPlan& rank_;
  RankSpeed speed_;
  const ExchangeTimes& exchanges_;
  const RankLayout layout_;
  const CacheLayout cache_;
};

}  // namespace yoke

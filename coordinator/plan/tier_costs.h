// What a rank's experts cost beyond their arithmetic, because they are not all on its device.
#pragma once

#include "common/model/cache_layout.h"
#include "coordinator/plan/speeds.h"
#include "proto/plan.pb.h"

namespace yoke {

inline constexpr double kFileBytesPerSecond = 2e9;

class TierCosts {
 public:
  // What a layer's rows ask of the rank.
  struct Demand {
    v1::PromptPath path = v1::PROMPT_PATH_CPU;
    int rows = 1;
    double position = 0;  // Of the first row.
    double experts = 0;   // That they choose.
    double pairs = 0;
    // The device's own work, behind which streaming can hide.
    double attention_seconds = 0;
    double experts_seconds = 0;
  };

  TierCosts(const v1::Plan& plan, const v1::RankPlan& rank, const RankLayout& layout,
            const RankSpeed& speed);

  double LayerSeconds(const ExpertShard& shard, const Demand& demand) const;

 private:
  struct Loan {
    double bytes = 0;
    int staging_buffer_slots = 0;
  };

  double PartAbsent(const Demand& demand) const;
  Loan LoanFor(v1::PromptPath path, int rows) const;
  double MissSeconds(const ExpertShard& shard, const Demand& demand) const;
  double StreamSeconds(const ExpertShard& shard, const Demand& demand) const;

  const v1::RankPlan& rank_;
  const RankLayout& layout_;
  CacheLayout cache_;
  RankSpeed speed_;
  double expert_bytes_;
  double part_in_file_;  // Of those bytes.
};

}  // namespace yoke

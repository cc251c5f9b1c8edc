// What a rank's experts cost beyond their arithmetic, because they are not all on its device.
#pragma once

#include "common/model/cache_layout.h"
#include "coordinator/plan/speeds.h"
#include "proto/plan.pb.h"

namespace yoke {

inline constexpr double kFileBytesPerSecond = 2e9;

// What a layer's rows ask of a rank.
struct LayerDemand {
  v1::PromptPath path = v1::PROMPT_PATH_CPU;
  int rows = 1;
  double position = 0;  // Of the first row.
  double experts = 0;   // That they choose.
  double pairs = 0;
  // The device's own work, behind which streaming can hide.
  double attention_seconds = 0;
  double experts_seconds = 0;
};

// `cache` is empty if the rank has none.
double OffloadSeconds(const v1::RankPlan& rank, const RankLayout& layout, const CacheLayout& cache,
                      const RankSpeed& speed, int layer, const LayerDemand& demand);

}  // namespace yoke

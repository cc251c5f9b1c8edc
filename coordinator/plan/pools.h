// The limits on the ranks' memory, and what a plan draws from each.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/architectures/model_spec.h"
#include "coordinator/plan/options.h"
#include "proto/plan.pb.h"
#include "proto/topology.pb.h"

namespace yoke {

// An amount of memory that some ranks share. A rank's bytes count against each pool that has it.
struct Pool {
  std::string name;
  bool is_vram = false;
  int64_t free_bytes = 0;
  std::vector<int> ranks;
};

// For a plan whose ranks are placed.
std::vector<Pool> MakePools(const v1::Topology& topology, const PlanOptions& options,
                            const v1::Plan& plan);

// What one rank needs, or several together.
struct Footprint {
  int64_t weight_bytes = 0;
  int64_t working_bytes = 0;
  int64_t runtime_bytes = 0;
  int64_t page_bytes = 0;  // For each KV page.

  int64_t fixed_bytes() const { return weight_bytes + working_bytes + runtime_bytes; }
};

struct RankFootprint {
  Footprint vram, ram;
};

// What the driver and the libraries take on each rank's GPU; 0 for CPU ranks.
int64_t RuntimeBytes(const v1::Plan& plan);

// For a plan that has its split, `context`, `parallel` and `step_rows`.
std::vector<RankFootprint> MeasureRanks(const ModelSpec& model, const v1::Plan& plan);

Footprint DrawOn(const Pool& pool, const std::vector<RankFootprint>& ranks);

// As in "1073741824 bytes (1024 MiB)".
std::string FormatBytes(int64_t bytes);

}  // namespace yoke

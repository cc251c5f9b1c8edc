// The limits on the ranks' memory, and what a plan draws from each.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/model/rank_layout.h"
#include "coordinator/plan/inputs.h"
#include "proto/plan.pb.h"
#include "proto/topology.pb.h"

namespace yoke {

// An amount of memory that some ranks share. A rank's bytes count against each pool that has it.
struct Pool {
  std::string name;
  bool is_vram = false;
  int64_t free_bytes = 0;
  std::vector<int> ranks;
  std::vector<int> guests;  // Ranks whose cold pools count against it.
};

// For a plan whose ranks are placed.
std::vector<Pool> MakePools(const PlanInputs& inputs, const v1::Plan& plan);

// The most that each rank could take of the memory that holds its weights.
std::vector<int64_t> RoomOfRanks(const std::vector<Pool>& pools, const v1::Plan& plan);

// Sets each rank's `ram_share_bytes`, so that together they exceed no pool.
void ShareRam(const std::vector<Pool>& pools, v1::Plan& plan);

// A card with less free VRAM than this could hold no part of any model.
int64_t LeastUsefulVramBytes();

// What one rank needs, or several together.
struct Footprint {
  int64_t weight_bytes = 0;
  int64_t working_bytes = 0;
  int64_t runtime_bytes = 0;
  int64_t page_bytes = 0;  // For each KV page.

  int64_t fixed_bytes() const { return weight_bytes + working_bytes + runtime_bytes; }
  Footprint& operator+=(const Footprint& other);
};

struct RankFootprint {
  Footprint vram, ram;
  int64_t cold_bytes = 0;
  bool parks_in_cold = false;
  int64_t state_bytes = 0;        // Of a checkpoint.
  int64_t parked_page_bytes = 0;  // With the page's part of a checkpoint.

  // In the memory that holds the weights.
  const Footprint& device() const { return vram.runtime_bytes > 0 ? vram : ram; }
};

// For a plan that has its split, `context`, `parallel` and `step_rows`.
std::vector<RankFootprint> MeasureRanks(const ModelSpec& model, const v1::Plan& plan);

// Follows a plan while sizes are tried on it, and emits its programs only once.
class TrialLayouts {
 public:
  // Both must outlive this.
  TrialLayouts(const ModelSpec& model, const v1::Plan& plan) : model_(model), plan_(plan) {}

  // For the plan's present sizes.
  const RankLayout& Of(int rank) const;
  std::vector<RankFootprint> Measure() const;

  // Must follow any other change: of the ranges, or of whether a rank has tiers.
  void Forget() { layouts_.clear(); }

 private:
  const ModelSpec& model_;
  const v1::Plan& plan_;
  mutable std::map<int, RankLayout> layouts_;
};

Footprint DrawOn(const Pool& pool, const std::vector<RankFootprint>& ranks);

// There is room for a checkpoint with every so many parked pages; 0 if the model has no state.
int64_t PagesPerCheckpoint(const std::vector<RankFootprint>& ranks, int context);

// What one parked page takes of the pool.
int64_t ParkedPageBytes(const Pool& pool, const std::vector<RankFootprint>& ranks);

// The parked pages that `mib` of RAM hold.
int64_t ParkedPagesIn(int64_t mib, const std::vector<RankFootprint>& ranks);

// The failure for a pool that is too small for `need` with the pages of one context.
absl::Status Shortfall(const std::vector<Pool>& pools, const std::vector<RankFootprint>& ranks,
                       int context);

v1::MemoryBudget MakeBudget(const Footprint& need, int kv_pages);

// As in "1073741824 bytes (1024 MiB)".
std::string FormatBytes(int64_t bytes);

}  // namespace yoke

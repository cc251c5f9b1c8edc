// The limits on the ranks' memory, and what a plan draws from each.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "common/model/rank_layout.h"
#include "coordinator/plan/inputs.h"
#include "coordinator/plan/placement.h"
#include "proto/plan.pb.h"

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

// Each rank's bytes of RAM, which together exceed no pool.
std::vector<double> RamShares(const std::vector<Pool>& pools, int ranks);

// A card with less free VRAM than this could hold no part of any model.
int64_t LeastUsefulVramBytes();

// What one rank needs, or several together.
struct Footprint {
  int64_t weight_bytes = 0;
  int64_t working_bytes = 0;
  int64_t runtime_bytes = 0;
  int64_t page_bytes = 0;  // For each KV page.

  int64_t BytesWith(int kv_pages) const {
    return weight_bytes + working_bytes + runtime_bytes + page_bytes * kv_pages;
  }
  Footprint& operator+=(const Footprint& other);
};

struct RankFootprint {
  Footprint vram, ram;
  int64_t cold_bytes = 0;
  bool swaps_to_cold = false;
  int64_t state_bytes = 0;      // Of a checkpoint.
  int64_t swap_page_bytes = 0;  // With the page's part of a checkpoint.

  // In the memory that holds the weights.
  const Footprint& device() const { return vram.runtime_bytes > 0 ? vram : ram; }
};

// A sharded plan on which sizes are tried. It emits the ranks' programs only once.
class Trial {
 public:
  // `model` and `pools` must outlive this.
  Trial(const ModelSpec& model, const std::vector<Pool>& pools, v1::Plan plan)
      : model_(model), pools_(pools), plan_(std::move(plan)) {}

  v1::Plan& plan() { return plan_; }
  const std::vector<Pool>& pools() const { return pools_; }

  // Must follow a change of the ranges, or of whether a rank has tiers.
  void ForgetPrograms() { layouts_.clear(); }

  // These answer for the plan's present sizes.
  const RankLayout& Layout(int rank) const;
  std::vector<RankFootprint> Measure() const;
  int64_t SpareBytes(const Pool& pool, const std::vector<RankFootprint>& ranks) const;
  bool Fits() const;
  // ResourceExhausted, naming the pool that is shortest, the bytes needed and the bytes free.
  absl::Status Shortfall() const;
  // The KV pages in one of `parts` of what all else leaves free, up to a context for each sequence.
  int64_t PagesWithin(int parts) const;

 private:
  const ModelSpec& model_;
  const std::vector<Pool>& pools_;
  v1::Plan plan_;
  mutable std::map<int, RankLayout> layouts_;
};

// The swap space has a checkpoint for every so many pages; 0 if the model has no recurrent state.
int64_t PagesPerCheckpoint(const std::vector<RankFootprint>& ranks, int context);

// What one page of swap space takes of the pool.
int64_t SwapPageBytes(const Pool& pool, const std::vector<RankFootprint>& ranks);

// As in "1073741824 bytes (1024 MiB)".
std::string FormatBytes(int64_t bytes);

}  // namespace yoke

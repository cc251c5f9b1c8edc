#include "coordinator/plan/tier_costs.h"

#include <algorithm>
#include <cmath>

namespace yoke {
namespace {

// Some experts are more popular than others, and text stays with them for a while. So a row misses
// the part of the experts that is absent, to this power.
constexpr double kSkew = 2.5;

constexpr double kMissRequestSeconds = 12e-6;  // From the device to the host, and back.
constexpr double kWaveSeconds = 60e-6;         // Of kernels that are too small to fill the GPU.
constexpr double kFurtherRowPart = 0.4;        // Of what an expert's first row takes on the CPU.
constexpr double kRepackPasses = 4;   // Over a streamed expert's bytes, at the VRAM's rate.
constexpr double kStagingPasses = 3;  // Over RAM, for an expert that comes from the file.

}  // namespace

TierCosts::TierCosts(const v1::Plan& plan, const v1::RankPlan& rank, const RankLayout& layout,
                     const RankSpeed& speed)
    : rank_(rank),
      layout_(layout),
      cache_(rank.tiers().has_cache() ? LayOutCache(layout, plan) : CacheLayout()),
      speed_(speed),
      expert_bytes_(static_cast<double>(std::max<int64_t>(layout.weights.ExpertBytes(), 1))),
      part_in_file_(static_cast<double>(rank.memory().spilled_file_bytes()) / expert_bytes_) {}

// The KV pages that the sequence has not reached serve as slots of the expert cache.
double TierCosts::PartAbsent(const Demand& demand) const {
  const v1::MemoryBudget& memory = rank_.memory();
  const double used_bytes =
      static_cast<double>(layout_.page_bytes) * (demand.position + demand.rows) / kPageTokens;
  const double free_bytes =
      rank_.tiers().cache().most_slots() > 0
          ? 0
          : std::max(static_cast<double>(memory.kv_bytes()) - used_bytes, 0.0);
  return part_in_file_ +
         std::max(static_cast<double>(memory.spilled_ram_bytes()) - free_bytes, 0.0) /
             expert_bytes_;
}

double TierCosts::LayerSeconds(const ExpertShard& shard, const Demand& demand) const {
  if (!rank_.has_tiers()) return 0;
  return demand.path == v1::PROMPT_PATH_CPU ? MissSeconds(shard, demand)
                                            : StreamSeconds(shard, demand);
}

// The cores and the bus share the misses. The bus draws on RAM even where the cores cannot.
double TierCosts::MissSeconds(const ExpertShard& shard, const Demand& demand) const {
  const double power = 1 + (kSkew - 1) * (1 - demand.experts / shard.held.size());
  const double bytes = demand.experts * static_cast<double>(shard.slot.bytes);
  const double from_file = bytes * std::pow(part_in_file_, power) / kFileBytesPerSecond;
  if (!rank_.tiers().has_cache()) return from_file;
  const double pcie = speed_.pcie_bytes_per_second.value;
  const double cores = speed_.cores_bytes_per_second.value /
                       (1 + kFurtherRowPart * std::max(demand.pairs / demand.experts - 1, 0.0));
  const double both = std::min(pcie + cores, speed_.ram_bytes_per_second.value + pcie / 2);
  const double row_bytes = 2.0 * sizeof(float) * demand.rows * layout_.limits.hidden;
  return kMissRequestSeconds + row_bytes / pcie +
         bytes * std::pow(PartAbsent(demand), power) / both + from_file;
}

TierCosts::Loan TierCosts::LoanFor(v1::PromptPath path, int rows) const {
  if (path < v1::PROMPT_PATH_BORROWED || !rank_.tiers().has_cache())
    return {0, cache_.staging_buffer_slots};
  const int64_t bytes = LayOutLoan(layout_, rows).bytes;
  const int slots = cache_.BorrowedStagingSlots(rows, rank_.tiers().cache().bytes() - bytes);
  return {static_cast<double>(bytes + kStagingBuffers * cache_.slot_bytes * slots),
          std::max(slots, cache_.staging_buffer_slots)};
}

double TierCosts::StreamSeconds(const ExpertShard& shard, const Demand& demand) const {
  const Loan loan = LoanFor(demand.path, demand.rows);
  const auto slot_bytes = static_cast<double>(shard.slot.bytes);
  const double experts = (demand.path == v1::PROMPT_PATH_SHARED ? shard.shared : shard.held).size();
  // A rank that only helps reads the file, which is in RAM only if that has room for a second copy.
  const bool helps = shard.held.empty();
  const bool has_room_for_file = rank_.ram_share_bytes() >= 2 * layout_.weights.ExpertBytes();
  const double absent =
      experts * (helps ? 1 : std::min(PartAbsent(demand) + loan.bytes / expert_bytes_, 1.0));
  const double on_disk = experts * (!helps ? part_in_file_ : has_room_for_file ? 0 : 1);
  double rate = speed_.pcie_bytes_per_second.value;
  if (helps) rate = std::min(rate, speed_.ram_bytes_per_second.value / kStagingPasses);

  const double transfer = slot_bytes * std::max(absent / rate, on_disk / kFileBytesPerSecond);
  const double handling =
      kWaveSeconds * std::ceil(absent / loan.staging_buffer_slots) +
      kRepackPasses * absent * slot_bytes / speed_.weight_bytes_per_second.value;
  const double hidden =
      demand.experts_seconds +
      std::min(demand.attention_seconds, 2 * loan.staging_buffer_slots * slot_bytes / rate);
  return std::max(transfer - hidden, handling);
}

}  // namespace yoke

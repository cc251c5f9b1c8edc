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

struct LayerCosts {
  const v1::RankPlan& rank;
  const RankLayout& layout;
  const CacheLayout& cache;
  const RankSpeed& speed;
  const ExpertShard& shard;
  const LayerDemand& demand;
  double slot_bytes = static_cast<double>(shard.slot.bytes);
  double expert_bytes = static_cast<double>(std::max<int64_t>(layout.weights.ExpertBytes(), 1));
  double part_in_file = static_cast<double>(rank.memory().spilled_file_bytes()) / expert_bytes;
  double pcie = speed.pcie_bytes_per_second.value;

  // The KV pages that the sequence has not reached serve as slots of the expert cache.
  double PartAbsent() const {
    const double used_bytes =
        static_cast<double>(layout.page_bytes) * (demand.position + demand.rows) / kPageTokens;
    const double unused_bytes = static_cast<double>(rank.memory().kv_bytes()) - used_bytes;
    const double lent_bytes =
        rank.tiers().cache().most_slots() > 0 ? 0 : std::max(unused_bytes, 0.0);
    const double in_ram = static_cast<double>(rank.memory().spilled_ram_bytes()) - lent_bytes;
    return part_in_file + std::max(in_ram, 0.0) / expert_bytes;
  }

  // The cores and the bus share the misses. The bus draws on RAM even where the cores cannot.
  double MissSeconds() const {
    const double power = 1 + (kSkew - 1) * (1 - demand.experts / shard.held.size());
    const double bytes = demand.experts * slot_bytes;
    const double from_file = bytes * std::pow(part_in_file, power) / kFileBytesPerSecond;
    if (!rank.tiers().has_cache()) return from_file;
    const double cores = speed.cores_bytes_per_second.value /
                         (1 + kFurtherRowPart * std::max(demand.pairs / demand.experts - 1, 0.0));
    const double both = std::min(pcie + cores, speed.ram_bytes_per_second.value + pcie / 2);
    const double row_bytes = 2.0 * sizeof(float) * demand.rows * layout.limits.hidden;
    return kMissRequestSeconds + row_bytes / pcie + bytes * std::pow(PartAbsent(), power) / both +
           from_file;
  }

  double StreamSeconds() const {
    int64_t loan_bytes = 0;
    int staging_slots = cache.staging_buffer_slots;
    if (demand.path >= v1::PROMPT_PATH_BORROWED && rank.tiers().has_cache()) {
      loan_bytes = LayOutLoan(layout, demand.rows).bytes;
      const int slots =
          cache.BorrowedStagingSlots(demand.rows, rank.tiers().cache().bytes() - loan_bytes);
      loan_bytes += kStagingBuffers * cache.slot_bytes * slots;
      staging_slots = std::max(staging_slots, slots);
    }
    const double experts =
        (demand.path == v1::PROMPT_PATH_SHARED ? shard.shared : shard.held).size();
    // A rank that only helps reads the file, which is in RAM only if that has room for a second
    // copy.
    const bool helps = shard.held.empty();
    const bool has_room_for_file = rank.ram_share_bytes() >= 2 * layout.weights.ExpertBytes();
    const double part_lent = static_cast<double>(loan_bytes) / expert_bytes;
    const double absent = experts * (helps ? 1 : std::min(PartAbsent() + part_lent, 1.0));
    const double on_disk = experts * (!helps ? part_in_file : has_room_for_file ? 0 : 1);
    const double rate =
        helps ? std::min(pcie, speed.ram_bytes_per_second.value / kStagingPasses) : pcie;

    const double transfer = slot_bytes * std::max(absent / rate, on_disk / kFileBytesPerSecond);
    const double handling =
        kWaveSeconds * std::ceil(absent / staging_slots) +
        kRepackPasses * absent * slot_bytes / speed.weight_bytes_per_second.value;
    const double hidden = demand.experts_seconds +
                          std::min(demand.attention_seconds, 2 * staging_slots * slot_bytes / rate);
    return std::max(transfer - hidden, handling);
  }
};

}  // namespace

double OffloadSeconds(const v1::RankPlan& rank, const RankLayout& layout, const CacheLayout& cache,
                      const RankSpeed& speed, int layer, const LayerDemand& demand) {
  const LayerCosts costs = {rank, layout, cache, speed, layout.weights.experts[layer], demand};
  return demand.path == v1::PROMPT_PATH_CPU ? costs.MissSeconds() : costs.StreamSeconds();
}

}  // namespace yoke

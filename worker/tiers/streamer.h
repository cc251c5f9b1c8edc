// Brings all the experts that VRAM lacks past the GPU, for a pass with many rows.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "worker/tiers/expert_cache.h"
#include "worker/tiers/expert_homes.h"
#include "worker/tiers/slots.h"

namespace yoke {

// A layer runs in waves of ascending ids, each with as many absent experts as fill a bay. While one
// wave is computed, the next two are on their way, whichever layers they belong to.
class Streamer {
 public:
  // `tables` has a pointer for each id, on the device. All arguments must outlive the streamer.
  Streamer(Backend& backend, const ExpertHomes& homes, const std::byte** tables, Slots staging);

  // `bays` is divided into kBays. Adds to `traffic` what the whole pass will read.
  void Begin(const ExpertCache& cache, bool is_shared, Slots bays, v1::ExpertTraffic& traffic);

  // Call it for each layer in which the pass has experts, in order.
  void Mix(const Batch& batch, const Routing& routing, Experts experts, Sum sum);

 private:
  struct Wave {
    int layer = 0;
    Interval experts;
    std::vector<int> absent;  // Ids.
  };

  void PlanLayer(const ExpertCache& cache, int index, Interval range, v1::ExpertTraffic& traffic);
  void StartWave(size_t number);

  Backend& backend_;
  const ExpertHomes& homes_;
  const std::byte** device_tables_;
  Slots staging_;
  std::array<std::unique_ptr<Conveyor>, 2> conveyors_;

  // Of the pass. Wave n travels by conveyor, bay and part of the staging n % 2.
  Slots bays_;
  std::vector<const std::byte*> tables_;
  std::vector<Wave> waves_;
  size_t next_wave_ = 0;
  size_t next_to_read_ = 0;
};

}  // namespace yoke

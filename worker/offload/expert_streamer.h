// For prefill: streams every expert that VRAM lacks through staging buffers on the GPU.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "worker/offload/expert_cache.h"
#include "worker/offload/host_expert_store.h"
#include "worker/offload/slots.h"

namespace yoke {

// A layer runs in waves of ascending ids, each with as many absent experts as fill a staging
// buffer. While one wave is computed, the next two are being copied, whichever layers they belong
// to.
class ExpertStreamer {
 public:
  // `table` has a pointer for each id, on the device. All arguments must outlive the streamer.
  ExpertStreamer(Backend& backend, const HostExpertStore& store, const std::byte** table,
                 Slots bounce_buffers);

  // `staging` is divided into kStagingBuffers equal parts. Adds to `traffic` what the whole pass
  // will read.
  void Begin(const ExpertCache& cache, bool is_shared, Slots staging, v1::ExpertTraffic& traffic);

  // Call it for each layer in which the pass has experts, in order.
  void RunExperts(const Batch& batch, const Routing& routing, Experts experts, Sum sum);

 private:
  struct Wave {
    int layer = 0;
    Interval experts;
    std::vector<int> absent;  // Ids.
    bool bounces = false;     // Some of those are not page-locked.
  };

  void PlanLayer(const ExpertCache& cache, int index, Interval range, v1::ExpertTraffic& traffic);
  Slots StagingOf(size_t wave) const;
  void StartWave(size_t number);

  Backend& backend_;
  const HostExpertStore& store_;
  const std::byte** device_table_;
  Slots bounce_buffers_;
  std::array<std::unique_ptr<CopyStream>, 2> copy_streams_;

  // Of the pass. Wave n uses copy stream, staging buffer and half of the bounce buffers n % 2.
  Slots staging_;
  std::vector<const std::byte*> table_;
  std::vector<Wave> waves_;
  size_t next_wave_ = 0;
  size_t next_to_read_ = 0;
};

}  // namespace yoke
